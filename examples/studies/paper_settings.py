"""Why do the -paper presets fail? A walk from each to its -wide preset, one change at a time.

The runs are only long enough to show whether the loss is stable. Pass Omniglot as --items.
"""

import plotly.graph_objects as go
from common import Study, colour_of, over_seeds

import ticircuits as tic

SHORT = {"steps": 48, "records": 12}
# The batch comes first, since the paper's costs most.
WALK = {
    "batch": ("contexts", "queries"),
    "centring": ("raw_items", "item_length"),
    "rate": ("lr",),
    "scales": ("position_scale", "label_scale"),
    "clipping": ("clip",),
    "schedule": ("warmup_steps", "decay_share"),
}


def cells_of(regime):
    """The walk, which ends at the -wide preset, and then that preset with one change undone."""
    wide = tic.preset(f"{regime}-wide").flat()
    cells, so_far = {"paper": {}}, {}
    for name, keys in WALK.items():
        so_far = so_far | {key: wide[key] for key in keys}
        cells[f"+ {name}"] = so_far
    for name in ("centring", "rate"):
        cells[f"wide - {name}"] = {key: so_far[key] for key in so_far if key not in WALK[name]}
    return cells


study = Study(__file__, __doc__, seeds=1)
results, plots = [], {}
for regime, title in {"iwl": "In weights", "icl": "In context"}.items():
    plot = go.Figure(layout={"xaxis_title": "Training step", "yaxis_title": "Loss"})
    for number, (name, changes) in enumerate(cells_of(regime).items()):
        cell = f"{regime},{name}"
        for run in study.runs(f"{regime}-paper", cell, **SHORT, **changes):
            losses = run.history.loss.dropna()
            summary = {"highest": losses.max(), "last": losses.tail(len(losses) // 4 + 1).mean()}
            results.append({(cell, "loss"): summary})
        line = {"color": "#444", "dash": "dash" if number % 2 else "dashdot"}
        if not name.startswith("wide"):
            line = {"color": colour_of(name)}
        plot.add_scatter(x=losses.index, y=losses, name=name, mode="lines", line=line)
    plots[title] = plot.add_hline(1, line_dash="dot", line_width=1).update_yaxes(
        type="log", dtick=1
    )
study.publish(over_seeds(results), plots, "Towards our settings (a guesser's loss is 1)")
