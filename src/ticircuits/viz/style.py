"""The shared look of all plots."""

import html
from typing import Any

import pandas as pd
import plotly.graph_objects as go

# Okabe and Ito's palette, which survives colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7B61A8", "#666666")
GROUP_COLOURS = {
    "adjacent": "#555555",
    "link": "#E69F00",
    "exception": "#E69F00",
    "shown": "#7B61A8",
    "inner": "#D55E00",
    "one_terminal": "#0072B2",
    "both_terminal": "#009E73",
    "between_inner": "#CC79A7",
    "between_terminal": "#56B4E9",
    "undetermined": "#BBBBBB",
}
_AXIS = {
    "showline": True,
    "linecolor": "#333",
    "ticks": "outside",
    "showgrid": False,
    "zeroline": False,
    "automargin": True,
    "title": {"standoff": 8},
}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": "#222"},
        "colorway": PALETTE,
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "plot_bgcolor": "white",
        "paper_bgcolor": "white",
        "margin": {"l": 70, "r": 20, "t": 50, "b": 60},
        "title": {"x": 0.02, "font": {"size": 15}},
    }
)
PANELS_WIDTH = 1120


def text(value: object) -> str:
    """plotly reads labels as HTML and TeX; users' text must stay text."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def words(name: object) -> str:
    return text(name).replace("_", " ")


def head_name(head: Any) -> str:
    return "L{}H{}".format(*head)


def row_names(index: pd.Index) -> list[str]:
    """Such as "L1H3 query" or "label → position", from the levels of an index."""

    def name(row: dict[Any, Any]) -> str:
        parts: list[str] = []
        for level, value in row.items():
            kind, has_layer = str(level).split("_")[-1], bool(parts) and parts[-1].startswith("L")
            if kind == "layer":
                parts.append(f"L{text(value)}")
            elif kind != "head":
                parts.append(f"→ {words(value)}" if level in ("key", "written") else words(value))
            elif str(value).isdigit() or value == "mlp":
                parts.append(
                    (parts.pop() if has_layer else "") + ("MLP" if value == "mlp" else f"H{value}")
                )
            else:  # the embedding, the output, or several senders
                parts[len(parts) - has_layer :] = [text(value)]
        return " ".join(parts)

    return [name(row) for row in index.to_frame(index=False).to_dict("records")]


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def canvas(x_title: str, y_title: str, title: str = "") -> go.Figure:
    titles = {"xaxis": {"title": x_title}, "yaxis": {"title": y_title}, "title": title}
    return go.Figure(layout={"template": TEMPLATE, "width": 680, "height": 440, **titles})


def guide_line(figure: go.Figure, y: float) -> None:
    line = {"color": "#999", "dash": "dot", "width": 1}
    figure.add_shape(type="line", xref="x domain", x0=0, x1=1, y0=y, y1=y, line=line, layer="below")


def error_bars(value: pd.Series, low: pd.Series, high: pd.Series) -> dict[str, Any]:
    return {"array": high - value, "arrayminus": value - low, "thickness": 1.2, "width": 2}


def interval_bars(table: pd.DataFrame, column: str) -> dict[str, Any] | None:
    """From `<column>_low` and `_high`, or from a `low` and `high` or `stderr` right after it."""
    value, after = table[column], list(table.columns[list(table).index(column) + 1 :][:2])
    if {f"{column}_low", f"{column}_high"} <= set(table):
        return error_bars(value, table[f"{column}_low"], table[f"{column}_high"])
    if after == ["low", "high"]:
        return error_bars(value, table.low, table.high)
    if after[:1] == ["stderr"]:
        return error_bars(value, value - 1.96 * table.stderr, value + 1.96 * table.stderr)
    return None


def colour_bar(title: str) -> dict[str, Any]:
    return {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0}
