"""Every public function is documented in full, and its example runs."""

import doctest
import inspect
import re

import pytest
from helpers import ROOT
from public_api import PUBLIC


@pytest.fixture(scope="module")
def names():
    assumed = {}
    exec(
        re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"))[1], assumed
    )
    return assumed


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring(name, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert PUBLIC[name].__doc__
    if inspect.isfunction(PUBLIC[name]):
        # test_manual.py holds "Args:" to the signature.
        assert all(part in PUBLIC[name].__doc__ for part in ("Returns:", "Examples:"))
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, globs=names):
        assert not doctest.DocTestRunner().run(example).failed
