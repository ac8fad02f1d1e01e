"""Saving a figure as a page or a picture."""

import io
import re
from importlib import util
from pathlib import Path

import plotly.graph_objects as go
from PIL import Image

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.errors import InputError, require_choice
from ticircuits.viz.pages import AttentionView, render
from ticircuits.viz.sizing import PIXELS_A_MM, laid_out

_MM_AN_INCH, _CSS_DPI = 25.4, 96
_MAX_PIXELS = 100_000_000


def _draw(figure: go.Figure, kind: str, scale: float) -> bytes:
    if not util.find_spec("kaleido"):
        raise InputError(f"{kind.upper()} export needs kaleido: install the 'export' extra.")
    import kaleido
    from kaleido.errors import BrowserFailedError, ChromeNotFoundError

    size = {"width": figure.layout.width, "height": figure.layout.height}
    page = kaleido.PageGenerator(mathjax=False)
    page.header += "<style>@page { margin: 0 }</style>"  # or a PDF is shrunk and cut to fit
    try:
        options = {"format": kind, "scale": scale, **size}
        return kaleido.calc_fig_sync(figure, opts=options, kopts={"page_generator": page})
    except (ChromeNotFoundError, BrowserFailedError, FileNotFoundError):
        raise InputError(
            f"{kind.upper()} export needs Chrome or Chromium, and none could be started. Install "
            "one, or save as .html."
        ) from None


def _picture(figure: go.Figure, kind: str, width: float | None, dpi: float | None) -> bytes:
    pixels = figure.layout.width
    inches = width / _MM_AN_INCH if width else pixels / _CSS_DPI
    if kind == "pdf":
        return _draw(figure, kind, inches * _CSS_DPI / pixels)
    if kind == "svg":
        mm = inches * _MM_AN_INCH
        size = f'width="{mm:.1f}mm" height="{mm * figure.layout.height / pixels:.1f}mm"'
        svg = re.sub(r'width="\d+" height="\d+"', size, _draw(figure, kind, 1).decode(), count=1)
        return svg.encode()
    dpi = dpi or (300 if width else 2 * _CSS_DPI)
    scale = inches * dpi / pixels
    if scale**2 * pixels * figure.layout.height > _MAX_PIXELS:
        raise InputError(f"That size and dpi come to more than {_MAX_PIXELS:,} pixels.")
    saved = io.BytesIO()
    Image.open(io.BytesIO(_draw(figure, kind, scale))).save(saved, "png", dpi=(dpi, dpi))
    return saved.getvalue()


@checked
def save(
    drawing: go.Figure | AttentionView,
    path: files.PathLike,
    *,
    width: float | None = None,
    height: float | None = None,
    dpi: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a figure as offline HTML, or with the `export` extra and a Chrome as a picture.

    Args:
        drawing: A plotly figure, such as `viz.plot(table)`, or an attention view.
        path: Ending in .html, .png, .svg or .pdf.
        width: Of a picture, in millimetres. Journals ask for about 89 or 183. The figure is laid
            out at that size, with no text under 6 points, and panels take fewer columns if need be.
        height: In millimetres. By default one plot keeps its shape, and panels their heights.
        dpi: Of a PNG. By default 300 when `width` is given.
        overwrite: Also replace a file that ticircuits did not write, or that has changed since.

    Returns:
        The path.

    Examples:
        >>> viz.save(viz.plot(tic.load("icl").history), "loss.pdf", width=89)  # doctest: +SKIP
    """
    path = Path(path).expanduser()
    kind, is_view = path.suffix.lower().removeprefix("."), isinstance(drawing, AttentionView)
    if is_view:
        require_choice("file type for a view", kind, ["html"])
    require_choice("file type", kind, ("html", "png", "svg", "pdf"))
    if (kind == "html" and (width, height) != (None, None)) or (kind != "png" and dpi is not None):
        raise InputError("width and height are for .png, .svg and .pdf, and dpi is for .png.")
    if height is not None and width is None:
        raise InputError("Give a width with the height.")
    if any(not 20 <= size <= 2400 for size in (width, height, dpi) if size is not None):
        raise InputError("width and height (in millimetres) and dpi must be from 20 to 2,400.")
    files.require_writable(path)
    content: str | bytes
    if isinstance(drawing, AttentionView):
        content = render("single.html", figure=None, view=drawing)
    elif kind == "html":
        content = render("single.html", figure=drawing, view=None)
    else:
        across = int(width * PIXELS_A_MM) if width else drawing.layout.width or 700
        down = round(height * PIXELS_A_MM) if height else None
        content = _picture(laid_out(drawing, across, down), kind, width, dpi)
    files.write(path, content, overwrite)
    return path
