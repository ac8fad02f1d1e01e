"""`report`: the page for whatever a folder holds."""

from pathlib import Path

from ticircuits import files
from ticircuits.config import REGIMES
from ticircuits.errors import InputError
from ticircuits.run import Run
from ticircuits.runtime import Device
from ticircuits.study.explanation import explain
from ticircuits.study.run_page import run_page
from ticircuits.study.sweep_page import sweep_page
from ticircuits.study.sweep_results import MANIFEST, Sweep, load_sweep
from ticircuits.training import load


def _page(folder: Path, device: Device) -> str:
    if (folder / MANIFEST).exists():
        return sweep_page(load_sweep(folder))
    inside = [path.parent for path in sorted(folder.glob("[!.]*/config.json"))]
    if (folder / "config.json").exists() or not inside:
        run = load(folder, device=device)
        return run_page({run.name: explain(run)})
    inside.sort(key=lambda path: (*REGIMES, path.name).index(path.name))
    runs = {path.name: load(path, device=device) for path in inside}
    return run_page({name: explain(run) for name, run in runs.items()})


def report(
    source: Run | Sweep | files.PathLike,
    out: files.PathLike | None = None,
    *,
    device: Device = None,
) -> Path:
    """Write one offline page for a run, a folder of runs or a sweep, and return its path.

    It goes to `out`, or to report.html in the folder.
    """
    folder = source.folder if isinstance(source, Run | Sweep) else Path(source).expanduser()
    if out is None and folder is None:
        raise InputError("This run has no folder, so say where to write: report(run, 'page.html').")
    path = Path(out).expanduser() if out else Path(str(folder)) / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an .html file, so it cannot be written to {path}.")
    if isinstance(source, Run):
        page = run_page({source.name: explain(source)})
    else:
        page = _page(Path(str(folder)), device)
    files.write_atomically(path, page)
    return path
