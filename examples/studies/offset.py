"""Does the random position offset decide whether one head is essential?"""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__, seeds=5)
result = study.sweep("classification", grid={"random_offset": [True, False]})
worst = result.by_seed.query("name == 'worst_first_layer'").set_index(["random_offset", "seed"])
print(result.select("ablation").round(2).T)
plot = viz.plot(worst.value.rename("accuracy"))
study.publish(
    result.table, viz.panels({"The worst loss of one first-layer head": plot}, letters="")
)
