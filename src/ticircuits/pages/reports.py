"""`report`: the page for whatever a folder holds."""

from pathlib import Path

from ticircuits import files
from ticircuits.behaviour.own_model import Learner
from ticircuits.boundary import checked
from ticircuits.config import SHIPPED
from ticircuits.errors import InputError, RunFolderError, TicircuitsError
from ticircuits.pages.comparison_page import comparison_page
from ticircuits.pages.explanation import explain
from ticircuits.pages.learner_page import learner_page
from ticircuits.pages.run_page import run_page
from ticircuits.pages.sweep_page import sweep_page
from ticircuits.run import Run
from ticircuits.runtime import Device
from ticircuits.study.sweep_folder import MANIFEST
from ticircuits.study.sweep_results import Sweep, load_sweep
from ticircuits.training.api import load, locate
from ticircuits.trials import Comparison, Trials


def _folder_page(folder: Path, device: Device) -> str:
    if (folder / MANIFEST).exists():
        return sweep_page(load_sweep(folder))
    inside = [path.parent for path in sorted(folder.glob("[!.]*/config.json"))]
    if (folder / "config.json").exists() or not inside:
        run = load(folder, device=device)
        return run_page({run.name: explain(run)})
    inside.sort(key=lambda path: (*SHIPPED, path.name).index(path.name))
    runs, left_out = {}, {}
    for path in inside:
        try:
            runs[path.name] = explain(load(path, device=device))
        except TicircuitsError as error:
            left_out[path.name] = str(error)
    if not runs:
        raise RunFolderError(f"No run in {folder} can be opened. {left_out[inside[0].name]}")
    return run_page(runs, left_out)


def _is_as_stored(run: Run) -> bool:
    """It has the weights that its folder holds, and no hooks but those that it was trained with."""
    if run.identity is None:
        return False
    stored = run.identity.edited or run.trained_weights
    n_hooks = sum(len(module._forward_hooks) for module in run.model.modules())
    return n_hooks == len(run.identity.hooks) and files.checksum(run.model.weights()) == stored


def _default_path(source: Run | Sweep | Comparison | Trials | Learner | Path) -> Path:
    folder = source if isinstance(source, Path) else getattr(source, "folder", None)
    if folder is None or (isinstance(source, Run) and not _is_as_stored(source)):
        why = "has no folder" if folder is None else "differs from the one in its folder"
        raise InputError(
            f"This {type(source).__name__} {why}, so say where to write: report(..., 'page.html')."
        )
    if folder.resolve().is_relative_to(files.PACKAGE):
        return Path(f"{folder.name}-report.html")
    return folder / "report.html"


@checked
def report(
    source: Run | Sweep | Comparison | Trials | Learner | files.PathLike,
    out: files.PathLike | None = None,
    *,
    by: str | None = None,
    device: Device = None,
    overwrite: bool = False,
) -> Path:
    """Write one page that works offline.

    Args:
        source: A run, a sweep, the folder of either, a folder of runs, a `Learner` such as a
            language model, subjects' trials, or a comparison.
        out: The page's path. By default report.html in that folder, or for a shipped model
            NAME-report.html here. A checkpoint, or a run that you have changed, needs one.
        by: For trials or a comparison, a column of your file that splits the tables.
        device: For the runs of a folder. CUDA when present, else the CPU.
        overwrite: Also replace a file that ticircuits did not write, or that has changed since.

    Returns:
        The page's path.

    Examples:
        >>> tic.report(tic.load("icl"))  # doctest: +SKIP
        PosixPath('icl-report.html')
    """
    if by is not None and not isinstance(source, Comparison | Trials):
        raise InputError("by splits the tables of trials, or of a comparison.")
    if isinstance(source, str | Path):
        source = locate(source).expanduser()
    path = Path(out).expanduser() if out else _default_path(source)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an .html file, so it cannot be written to {path}.")
    files.require_writable(path)
    if isinstance(source, Run):
        page = run_page({source.name: explain(source)})
    elif isinstance(source, Comparison | Trials):
        page = comparison_page(source, by)
    elif isinstance(source, Learner):
        page, _ = learner_page(source)
    elif isinstance(source, Sweep):
        page = sweep_page(source)
    else:
        page = _folder_page(source, device)
    files.write(path, page, overwrite)
    return path
