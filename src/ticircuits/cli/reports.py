"""The commands that write the page of a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ticircuits as tic
from ticircuits.cli.shared import Device, plain_errors, print_accuracy


def report(
    folder: Annotated[str, typer.Argument(help="A run, a folder of runs, or a sweep.")],
    out: Annotated[Path | None, typer.Option(help="By default, FOLDER/report.html.")] = None,
    device: Device = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace any file.")] = False,
) -> None:
    """Write one HTML page that works offline."""
    with plain_errors():
        print(f"Report: {tic.report(folder, out, device=device, overwrite=overwrite)}")


def language_model(
    name: Annotated[str, typer.Argument(help="On the hub, or a folder.")],
    out: Annotated[Path, typer.Option(help="The folder for report.html.")],
    template: Annotated[
        str | None, typer.Option(help="A line with {first}, {second} and {answer}; \\n ends it.")
    ] = None,
    answers: Annotated[str, typer.Option(help="For a win and for a loss.")] = "yes,no",
    prefix: Annotated[str, typer.Option(help="Text before the examples.")] = "",
    words: Annotated[str | None, typer.Option(help="The items, with commas.")] = None,
    contexts: Annotated[int | None, typer.Option(min=1, help="By default, 24.")] = None,
    device: Device = None,
) -> None:
    """Pose the task as text to a causal language model, and write its report."""
    with plain_errors():
        from ticircuits import files
        from ticircuits.pages.learner_page import learner_page

        path = out.expanduser() / "report.html"
        files.require_writable(path)
        texts = {"template": template, "prefix": prefix}
        options: dict[str, Any] = {
            k: text.replace("\\n", "\n") for k, text in texts.items() if text
        }
        choices = [answer.strip() for answer in answers.split(",")]
        model = tic.language_model(name, answers=choices, words=words, device=device, **options)
        page, evaluation = learner_page(model, contexts)
        print_accuracy(model.name, evaluation.by_group().to_dict("index"))
        files.write(path, page)
        print(f"Report: {path}")
