"""Self-contained HTML and circuitsvis views. Nothing here needs the network."""

import re
import uuid
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from ticircuits.boundary import checked
from ticircuits.circuits import Head
from ticircuits.viz.sizing import is_diagram, names_along
from ticircuits.viz.style import SMALL

_MOST_NAMES = 100  # on an axis. With more, the overview is worth more than the names.
_PLOTLY_CONFIG = {
    "displaylogo": False,
    "showSendToCloud": False,
    "toImageButtonOptions": {"format": "svg"},
}


def _script(source: str) -> Markup:
    return Markup("<script>{}</script>").format(
        Markup(re.sub("(?i)</script", r"<\\/script", source))
    )


def _circuitsvis_script() -> Markup:
    # The package's own HTML loads from a CDN, or repeats this bundle and leaves a div open.
    bundle = metadata.distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")
    return _script(Path(str(bundle)).read_text(encoding="utf-8"))


def _figure_html(figure: go.Figure) -> Markup:
    """With an id that is not random, so that the same figure gives the same file."""
    return Markup(
        figure.to_html(_PLOTLY_CONFIG, full_html=False, include_plotlyjs=False, div_id="figure")
    )


def _room_for_names(figure: go.Figure, side: str) -> int:
    """The pixels along the x or y axis that it takes to show each of its names."""
    count = len(figure.layout[f"{side}axis"].ticktext or names_along(figure, side))
    return 60 + count * (SMALL + 1) if 0 < count <= _MOST_NAMES else 0


def _fitted(figure: go.Figure, height: int | None) -> Markup:
    """As JSON for an attribute, for page.js to draw at the width of its place, with no title."""
    drawn = figure.to_plotly_json()
    least_width, least_height = (_room_for_names(figure, side) for side in "xy")
    layout = {key: value for key, value in drawn["layout"].items() if key not in ("width", "title")}
    if is_diagram(figure):
        least_width = layout["width"] = figure.layout.width
        layout["height"] -= layout["margin"]["t"]  # which held the title
        layout["margin"]["t"] = 0
    else:
        layout["height"] = height or max(round(0.78 * layout["height"]), least_height)
        layout["margin"] = {"l": 40, "r": 8, "t": 8, "b": 30}
    text = to_json_plotly({"data": drawn["data"], "layout": layout, "least": least_width})
    return Markup(text.replace("&", "&amp;").replace("'", "&#39;"))


def _number(value: Any) -> Any:
    if isinstance(value, float):
        return "–" if pd.isna(value) else f"{round(value, 3) + 0:.3f}".replace("-", "−")
    return value


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ticircuits.viz"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"figure": _figure_html, "fitted": _fitted, "number": _number}
    environment.tests["diagram"] = is_diagram
    environment.globals |= {
        "plotly_script": lambda: _script(get_plotlyjs()),
        "circuitsvis_script": _circuitsvis_script,
    }
    return environment


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@dataclass(frozen=True)
class AttentionView:
    """circuitsvis's head browser. It shows itself in a notebook, and `save` writes it to a file."""

    props: dict[str, Any]

    def _repr_html_(self) -> str:
        return render("view.html", view=self, id=f"view-{uuid.uuid4().hex}")


@checked
def attention_view(table: pd.DataFrame) -> AttentionView:
    """Browse attention patterns with circuitsvis, offline.

    Args:
        table: From `circuits.attention`.

    Returns:
        An `AttentionView`, which shows itself in a notebook, and which `save` writes as HTML.

    Examples:
        >>> view = viz.attention_view(circuits.attention(model, episodes))
    """
    patterns = dict(iter(table.groupby(["layer", "head"], sort=False)))
    values = [pattern.to_numpy(dtype=float).round(3) for pattern in patterns.values()]
    limit = max(1.0, float(table.abs().max(axis=None)))
    props = {
        "attention": [pattern.tolist() for pattern in values],
        "attentionHeadNames": [str(Head(*head)) for head in patterns],
        "tokens": list(map(str, table.columns)),
        "maskUpperTri": not any(np.triu(pattern, 1).any() for pattern in values),
        "minValue": -limit,
        "maxValue": limit,
    }
    return AttentionView(props)
