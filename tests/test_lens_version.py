"""Under TransformerLens 4, here a stub, the first import that needs it says what to install."""

import subprocess
import sys

SCRIPT = """
import sys, types
from operator import attrgetter

sys.modules["transformer_lens"] = types.ModuleType("transformer_lens")
import ticircuits

for name in [*ticircuits.__all__, "circuits.patch"]:
    try:
        attrgetter(name)(ticircuits)
    except ImportError as error:
        print(name, error)
"""


def test_every_name_that_needs_transformer_lens_says_which_version():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    errors = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert {"train", "load", "circuits.patch", "language_model"} <= errors.keys()
    assert "Episodes" not in errors
    for name, error in errors.items():
        assert 'pip install "transformer-lens>=3.9,<4"' in error, name
