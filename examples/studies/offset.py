"""Does the random position offset decide whether one head is essential?"""

from common import Study, bars

from ticircuits import viz

study = Study(__file__, __doc__, seeds=5)
result = study.sweep("classification", grid={"random_offset": [True, False]})
print(result.select("ablation").round(2).T)
worst = result.by_seed.query("name == 'worst_first_layer'")
cells = worst.random_offset.astype(str).map({"True": "random offset", "False": "no offset"})
seeds = worst.assign(cell=cells, name=worst.seed, low=worst.value, high=worst.value)
plot = bars(seeds, "ablation", "Accuracy", "Seed").update_traces(error_y_visible=False)
title = "Without the first-layer head that costs most"
study.publish(result.table, viz.panels({title: plot}, letters=""))
