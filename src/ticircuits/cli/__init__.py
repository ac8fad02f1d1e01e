"""The command line: each command is a thin call into the Python API."""

import atexit
import gc
import re
import sys

import typer

from ticircuits.cli.reports import language_model, report
from ticircuits.cli.runs import reproduce, sweep, train
from ticircuits.cli.trials import compare

_ITEM_FILE = re.compile(r"\.(?!toml$|json$)[a-z]\w*$", re.IGNORECASE)  # any file but a recipe

app = typer.Typer(
    help="Train small transformers on transitive inference, and find their circuits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (reproduce, train, sweep, report, compare, language_model):
    app.command()(command)


def main() -> None:
    atexit.register(gc.freeze)  # or Python spends a second on garbage, just before it ends
    arguments: list[str] = []
    for word in sys.argv[1:]:
        # The shell turns `--items *.zip` into several words.
        if arguments[-2:-1] == ["--items"] and _ITEM_FILE.search(word) and word[0] != "-":
            arguments.append("--items")
        arguments.append(word)
    app(arguments, prog_name="ticircuits")
