"""Every public function, class and method, by its name on the API page."""

import inspect
import re

from helpers import ROOT

import ticircuits as tic
from ticircuits import circuits, viz

PUBLIC = {
    f"{module.__name__}.{name}": each
    for module in (tic, tic.reference, circuits, viz)
    for name in module.__all__
    if inspect.isfunction(each := getattr(module, name)) or inspect.isclass(each)
}
_HIDDEN = re.findall(r'- "!(.*)"', (ROOT / "mkdocs.yml").read_text(encoding="utf-8"))
# A method is public if it has a docstring, and the manual does not hide it.
METHODS = {
    f"{owner}.{name}": method
    for owner, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name in vars(kind)
    if name[0] != "_" and callable(method := getattr(kind, name)) and method.__doc__
    if inspect.isroutine(method) and not any(re.search(pattern, name) for pattern in _HIDDEN)
}
