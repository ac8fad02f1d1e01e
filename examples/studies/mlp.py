"""Does an MLP change the icl result?"""

from common import Study, groups

import ticircuits as tic

study = Study(__file__, __doc__)
# With an MLP the icl preset stays on its plateau, so the narrow model and Muon are tried too.
narrow = {"item_width": 7, "item_length": 1.15, "position_scale": 1.5, "n_positions": 50}
muon = {"optimizer": "muon", "lr": 7e-3, "init": "normal", "warmup_steps": 100, "beta2": 0.99}
bases = {
    "icl": tic.preset("icl"),
    "narrow": tic.preset(
        "icl", n_heads=4, d_head=16, steps=2700, decay_share=0.25, **narrow, **muon
    ),
}
blocks = {"no MLP": {}, "MLP": {"mlp": True}, "MLP,LayerNorm": {"mlp": True, "layer_norm": True}}
recipes = {
    f"{name},{block}": base.replace(**changes)
    for name, base in bases.items()
    for block, changes in blocks.items()
}
table = study.sweep(recipes).table
drawn = table.replace({"cell": {"^icl": "usual"}}, regex=True)
study.publish(table, {"": groups(drawn)}, "Training in context, with and without an MLP")
