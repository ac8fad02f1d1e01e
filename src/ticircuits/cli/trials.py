"""The command for subjects' trials."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ticircuits as tic
from ticircuits.cli.shared import plain_errors, print_accuracy


def _column(meaning: str) -> Any:
    return typer.Option(metavar="COLUMN", help=meaning)


def compare(
    sources: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="CSV, TSV or Excel files, or folders.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for report.html and scores.csv.")],
    first: Annotated[str, _column("The first item, or both items.")],
    second: Annotated[str | None, _column("The second item.")] = None,
    choice: Annotated[str | None, _column("The item that was chosen.")] = None,
    correct: Annotated[str | None, _column("Or whether the choice was right.")] = None,
    subject: Annotated[str | None, _column("The subject. By default, each file is one.")] = None,
    session: Annotated[list[str] | None, _column("Its change means new items. Repeatable.")] = None,
    count: Annotated[str | None, _column("The number of trials in a summary row.")] = None,
    ranking: Annotated[
        str | None, typer.Option(help="The items from the top, with commas.")
    ] = None,
    where: Annotated[str | None, typer.Option(help="The trials to score: 'phase == 2'.")] = None,
    feedback: Annotated[str | None, typer.Option(help="The trials that gave feedback.")] = None,
    sheet: Annotated[str | None, typer.Option(help="Of an Excel file.")] = None,
    run: Annotated[
        list[str] | None, typer.Option(help="A run, in place of the shipped models. Repeatable.")
    ] = None,
) -> None:
    """Set people's or animals' trials beside the models, in one page that works offline."""
    with plain_errors():
        from ticircuits.pages.reports import write_comparison

        trials = tic.read_trials(
            sources,
            subject=subject,
            first=first,
            second=second,
            choice=choice,
            correct=correct,
            ranking=ranking,
            where=where,
            session=session or (),
            feedback=feedback,
            count=count,
            sheet=sheet,
        )
        print(trials.summary)
        print_accuracy("subjects", trials.by_group().to_dict("index"))
        result = write_comparison(trials, run or [], out)
        print(result.scores[["log_likelihood", "vs_ceiling", "bic"]].round(3).to_string())
        print(f"Report: {out / 'report.html'}")
