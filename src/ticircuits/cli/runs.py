"""The commands that train."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import ticircuits as tic
from ticircuits.cli.shared import Device, assignments, plain_errors, print_accuracy
from ticircuits.config import PRESETS, REPRODUCED, resolve
from ticircuits.config.experiment import deal_out
from ticircuits.config.grid import plan
from ticircuits.errors import InputError

Items = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SOURCE",
        help="gaussian (default), omniglot, a folder or zip of images, or a file of vectors. "
        "Repeatable.",
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable."),
]
Steps = Annotated[int | None, typer.Option(help="Training steps.")]
Start = Annotated[str | None, typer.Option(help="A run folder or shipped model to fine-tune.")]
_RECIPE_HELP = f"A TOML file, a run's config.json, or one of: {', '.join(PRESETS)}."


def reproduce(
    items: Items = None,
    seed: Annotated[int | None, typer.Option(help="By default, 0.")] = None,
    out: Annotated[Path, typer.Option(help="Where to write.")] = Path("runs/reproduce"),
    settings: Settings = None,
    device: Device = None,
) -> None:
    """Train four regimes, and write the paper's Figures 2 to 5 into one report."""
    with plain_errors():
        changes = assignments(settings, seed=seed)
        for name, share in zip(REPRODUCED, deal_out(REPRODUCED, changes), strict=True):
            resolve(name, **share).check()  # a mistake should not wait for torch to load
        for regime, results in tic.reproduce(out, items=items, device=device, **changes).items():
            print_accuracy(regime, results["groups"])
        print(f"Report: {out / 'report.html'}")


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
    with plain_errors():
        changes = assignments(settings, seed=seed, steps=steps)
        resolve(preset, **changes).check()
        is_stored = Path(preset).name == "config.json"
        out = out or (Path(preset).parent if is_stored else Path("runs", Path(preset).stem))
        run = tic.train(preset, items=items, out=out, start=start, device=device, **changes)
        print_accuracy(run.name, tic.evaluate(run).by_group().to_dict("index"))
        print(f"Run folder: {out}")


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
    with plain_errors():
        changes = assignments(settings, steps=steps)
        values = {
            key: [v.strip() for v in text.split(",")] for key, text in assignments(grid).items()
        }
        plan(presets, seeds, values, changes)
        cluster = assignments(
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
                print(f"{cell}: training asked other pairs than those shown. See `trained`.")
        print(f"{result}\nTable: {out / 'results.csv'}")
        for cell, seed, error in result.failures.itertuples(index=False):
            print(f"Failed: {cell}, seed {seed}. {error}", file=sys.stderr)
        if len(result.failures):
            raise typer.Exit(1)
