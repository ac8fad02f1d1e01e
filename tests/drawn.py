"""Reading back what a figure shows."""

import io

import numpy as np
import pandas as pd


def marks(figure):
    """Its traces, without the bands of intervals."""
    return [trace for trace in figure.data if getattr(trace, "fill", None) is None]


def drawn(figure):
    """The heights and shades, in order."""
    values = (trace.z if trace.type == "heatmap" else trace.y for trace in marks(figure))
    return [number for each in values for number in np.ravel(each).astype(float)]


def everything(figure):
    """Every number that has a place in it: also along x, and at the ends of intervals."""
    found = []
    for trace in figure.data:
        if trace.type == "heatmap":
            found += [*np.ravel(trace.z), *pd.to_numeric(pd.Series(trace.x), errors="coerce")]
            notes = pd.Series(np.ravel(trace.hovertext or [""]))
            found += list(notes.str.extract(r"\((\S+) to (\S+)\)$").astype(float).to_numpy().flat)
            continue
        y = np.array(trace.y, dtype=float)
        found += [*y, *pd.to_numeric(pd.Series(trace.x), errors="coerce")]
        if trace.type != "box" and trace.error_y.array is not None:
            found += [*(y + trace.error_y.array), *(y - trace.error_y.arrayminus)]
    return {round(number, 3) for number in found if not np.isnan(number)}


def cells(figure):
    """A map, as a table."""
    trace = figure.data[0]
    return pd.DataFrame(trace.z, trace.y, trace.x)


def through_csv(table, **options):
    return pd.read_csv(io.StringIO(table.to_csv()), **options)
