"""The command line: each command is a thin call into the Python API."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import ticircuits as tic
from ticircuits.config import PRESETS, REPRODUCED, resolve
from ticircuits.config.experiment import deal_out
from ticircuits.config.grid import plan
from ticircuits.config.sections import KEYS
from ticircuits.errors import InputError, TicircuitsError, require_choice

app = typer.Typer(
    help="Train small transformers on transitive inference, and find their circuits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Items = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SOURCE",
        help="gaussian (default), omniglot, a folder or zip of images, or a file of vectors. "
        "Repeatable.",
    ),
]
Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, cuda when present.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable."),
]
Steps = Annotated[int | None, typer.Option(help="Training steps.")]
Start = Annotated[str | None, typer.Option(help="A run folder or shipped model to fine-tune.")]
_RECIPE_HELP = f"A TOML file, a run's config.json, or one of: {', '.join(PRESETS)}."
_ITEM_FILE = re.compile(r"\.(?!toml$|json$)[a-z]\w*$", re.IGNORECASE)  # any file but a recipe


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (TicircuitsError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("Stopped. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


def _assignments(texts: list[str] | None, **options: Any) -> dict[str, Any]:
    values = {key: value for key, value in options.items() if value is not None}
    for text in texts or []:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"Expected KEY=VALUE, got {text!r}.")
        require_choice("setting", key, KEYS)
        if key in values:
            raise InputError(f"{key} is given twice.")
        values[key] = value
    return values


def _print_accuracy(name: str, groups: dict[str, dict[str, Any]]) -> None:
    """`groups` has the rows of `by_group`."""
    scored = {group: row for group, row in groups.items() if group != "undetermined"}
    print(
        f"{name:<14}", "  ".join(f"{group} {row['accuracy']:.3f}" for group, row in scored.items())
    )
    if trained := [group for group, row in scored.items() if row.get("trained", "no") != "no"]:
        print(f"{'':<14}", f"Trained, on other items: {', '.join(trained)}.")


@app.command()
def reproduce(
    items: Items = None,
    seed: Annotated[int | None, typer.Option(help="By default, 0.")] = None,
    out: Annotated[Path, typer.Option(help="Where to write.")] = Path("runs/reproduce"),
    settings: Settings = None,
    device: Device = None,
) -> None:
    """Train four regimes, and write the paper's Figures 2 to 5 into one report."""
    with _plain_errors():
        changes = _assignments(settings, seed=seed)
        for name, share in zip(REPRODUCED, deal_out(REPRODUCED, changes), strict=True):
            resolve(name, **share).check()  # a mistake should not wait for torch to load
        for regime, results in tic.reproduce(out, items=items, device=device, **changes).items():
            _print_accuracy(regime, results["groups"])
        print(f"Report: {out / 'report.html'}")


@app.command()
def train(
    preset: Annotated[str, typer.Argument(help=_RECIPE_HELP)],
    out: Annotated[
        Path | None, typer.Option(help="The run folder. By default, runs/PRESET.")
    ] = None,
    items: Items = None,
    seed: Annotated[int | None, typer.Option(help="By default, 0.")] = None,
    steps: Steps = None,
    settings: Settings = None,
    start: Start = None,
    device: Device = None,
) -> None:
    """Train one model into a run folder. The same command resumes it."""
    with _plain_errors():
        changes = _assignments(settings, seed=seed, steps=steps)
        resolve(preset, **changes).check()
        is_stored = Path(preset).name == "config.json"
        out = out or (Path(preset).parent if is_stored else Path("runs", Path(preset).stem))
        run = tic.train(preset, items=items, out=out, start=start, device=device, **changes)
        _print_accuracy(run.name, tic.evaluate(run).by_group().to_dict("index"))
        print(f"Run folder: {out}")


@app.command()
def sweep(
    presets: Annotated[list[str], typer.Argument(help=_RECIPE_HELP)],
    out: Annotated[Path, typer.Option(help="The sweep's folder.")],
    seeds: Annotated[int, typer.Option(help="How many, counting from 0.")] = 10,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=V1,V2", help="Values to cross. Repeatable.")
    ] = None,
    items: Items = None,
    steps: Steps = None,
    settings: Settings = None,
    start: Start = None,
    device: Device = None,
    jobs: Annotated[
        int | None, typer.Option(help="Runs at a time. By default, one a core, or ten on a GPU.")
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs to Slurm.")] = False,
    partition: Annotated[str | None, typer.Option(help="Slurm partition.")] = None,
    account: Annotated[str | None, typer.Option(help="Slurm account.")] = None,
    qos: Annotated[str | None, typer.Option(help="Slurm quality of service.")] = None,
    time: Annotated[int | None, typer.Option(help="Slurm minutes a run. By default, 60.")] = None,
    gpus: Annotated[int | None, typer.Option(help="Slurm GPUs a run. By default, none.")] = None,
) -> None:
    """Train presets over seeds and a grid of settings. The same command resumes."""
    with _plain_errors():
        changes = _assignments(settings, steps=steps)
        values = {
            key: [v.strip() for v in text.split(",")] for key, text in _assignments(grid).items()
        }
        plan(presets, seeds, values, changes)
        cluster = _assignments(
            None, partition=partition, account=account, qos=qos, minutes=time, gpus=gpus
        )
        if cluster and not slurm:
            raise InputError("--partition, --account, --qos, --time and --gpus need --slurm.")
        result = tic.sweep(
            presets,
            out=out,
            seeds=seeds,
            grid=values,
            items=items,
            start=start,
            device=device,
            jobs=jobs,
            slurm=tic.Slurm(**cluster) if slurm else None,
            **changes,
        )
        if len(result.table):
            print(result.select("accuracy").round(3).to_string())
            for cell in result.table.query("measure == 'trained'").cell.unique():
                print(f"{cell}: pairs that the context did not show were trained, on other items.")
        print(f"{result}\nTable: {out / 'results.csv'}")
        for cell, seed, error in result.failures.itertuples(index=False):
            print(f"Failed: {cell}, seed {seed}. {error}", file=sys.stderr)
        if len(result.failures):
            raise typer.Exit(1)


@app.command()
def report(
    folder: Annotated[str, typer.Argument(help="A run, a folder of runs, or a sweep.")],
    out: Annotated[Path | None, typer.Option(help="By default, FOLDER/report.html.")] = None,
    device: Device = None,
) -> None:
    """Write one HTML page that works offline."""
    with _plain_errors():
        print(f"Report: {tic.report(folder, out, device=device)}")


def _column(meaning: str) -> Any:
    return typer.Option(metavar="COLUMN", help=meaning)


@app.command()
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
    with _plain_errors():
        from ticircuits.study.reports import write_comparison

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
        _print_accuracy("subjects", trials.by_group().to_dict("index"))
        result = write_comparison(trials, run or [], out)
        print(result.scores[["log_likelihood", "vs_ceiling", "bic"]].round(3).to_string())
        print(f"Report: {out / 'report.html'}")


@app.command()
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
    with _plain_errors():
        from ticircuits.study.reports import write_language_report

        texts = {"template": template, "prefix": prefix}
        options: dict[str, Any] = {
            k: text.replace("\\n", "\n") for k, text in texts.items() if text
        }
        choices = [answer.strip() for answer in answers.split(",")]
        model = tic.language_model(name, answers=choices, words=words, device=device, **options)
        _print_accuracy(
            model.name, write_language_report(model, contexts, out).by_group().to_dict("index")
        )
        print(f"Report: {out / 'report.html'}")


def main() -> None:
    arguments: list[str] = []
    for word in sys.argv[1:]:
        # The shell turns `--items *.zip` into several words.
        if arguments[-2:-1] == ["--items"] and _ITEM_FILE.search(word) and word[0] != "-":
            arguments.append("--items")
        arguments.append(word)
    app(arguments, prog_name="ticircuits")
