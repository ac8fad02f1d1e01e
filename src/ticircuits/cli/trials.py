"""The command for subjects' trials."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ticircuits as tic
from ticircuits.cli.shared import plain_errors, print_accuracy
from ticircuits.errors import InputError


def _column(meaning: str) -> Any:
    return typer.Option(metavar="COLUMN", help=meaning)


def _condition(meaning: str) -> Any:
    return typer.Option(metavar="CONDITION", help=meaning)


def _ranking(given: list[str]) -> str | dict[str, str] | None:
    if len(given) == 1 and "=" not in given[0]:
        return given[0]
    rankings = dict(text.split("=", 1) for text in given if "=" in text)
    if len(rankings) < len(given):
        raise InputError("Give --ranking once, or once for each subject or list, as NAME=A,B,C.")
    return rankings or None


def compare(
    sources: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Text files, workbooks or folders.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for report.html and the CSV files.")],
    first: Annotated[str, _column("The first item, or both items.")],
    second: Annotated[str | None, _column("The second item.")] = None,
    choice: Annotated[str | None, _column("The item or the side that was chosen.")] = None,
    sides: Annotated[
        str | None, typer.Option(help="The choices that mean the first and second item: f,j.")
    ] = None,
    correct: Annotated[str | None, _column("Or whether the choice was right.")] = None,
    subject: Annotated[str | None, _column("The subject. By default, each file is one.")] = None,
    ranking: Annotated[
        list[str] | None,
        typer.Option(help="The items from the top: A,B,C. Or, for each subject, NAME=A,B,C."),
    ] = None,
    ranking_by: Annotated[str | None, _column("Each of its values has its own ranking.")] = None,
    link: Annotated[str | None, typer.Option(help="The pair that joins two lists: EF.")] = None,
    is_trial: Annotated[str | None, _condition("The rows that are trials at all.")] = None,
    where: Annotated[str | None, _condition("The trials to score: 'phase == 2'.")] = None,
    missed: Annotated[str | None, _condition("The trials without an answer.")] = None,
    feedback: Annotated[str | None, _condition("The trials that gave feedback.")] = None,
    outcome: Annotated[str | None, _column("Whether feedback called the choice right.")] = None,
    rt: Annotated[str | None, _column("The reaction time.")] = None,
    order: Annotated[list[str] | None, _column("It puts the trials in order. Repeatable.")] = None,
    session: Annotated[list[str] | None, _column("Its change means new items. Repeatable.")] = None,
    count: Annotated[str | None, _column("The number of trials in a summary row.")] = None,
    sheet: Annotated[str | None, typer.Option(help="Of a workbook.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of text that is not UTF-8, such as cp1252.")
    ] = None,
    by: Annotated[str | None, _column("Split the tables by it, and contrast its values.")] = None,
    run: Annotated[
        list[str] | None, typer.Option(help="A run, in place of the shipped models. Repeatable.")
    ] = None,
    learners: Annotated[bool, typer.Option(help="Fit learners, or only describe.")] = True,
) -> None:
    """Set people's or animals' trials beside the models, in one page that works offline."""
    with plain_errors():
        trials = tic.read_trials(
            sources,
            subject=subject,
            first=first,
            second=second,
            choice=choice,
            sides=sides,
            correct=correct,
            ranking=_ranking(ranking or []),
            ranking_by=ranking_by,
            link=link,
            is_trial=is_trial,
            where=where,
            missed=missed,
            feedback=feedback,
            outcome=outcome,
            rt=rt,
            order=order or (),
            session=session or (),
            count=count,
            sheet=sheet,
            encoding=encoding,
        )
        print(trials.summary)
        groups = trials.by_group()
        if len(trials.lengths) == 1:
            print_accuracy("subjects", groups.to_dict("index"))
        else:
            for n_items in trials.lengths:
                print_accuracy(f"{n_items} items", groups.loc[n_items].to_dict("index"))

        from ticircuits.pages.comparison_page import write_comparison

        result = write_comparison(trials, (run or []) if learners else None, by, out)
        if isinstance(result, tic.Comparison):
            print(result.scores[["log_likelihood", "vs_best", "bic"]].round(3).to_string())
            print(result.verdict, result.feedback, sep="\n")
        print(f"Report: {out / 'report.html'}")
