"""Every public function, class and method, by its name on the API page."""

import inspect

import ticircuits as tic
from ticircuits import circuits, viz

PUBLIC = {
    f"{module.__name__}.{name}": each
    for module in (tic, tic.reference, circuits, viz)
    for name in module.__all__
    if inspect.isfunction(each := getattr(module, name)) or inspect.isclass(each)
}
# A method is public if it has a docstring.
METHODS = {
    f"{owner}.{name}": method
    for owner, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name in vars(kind)
    if name[0] != "_" and callable(method := getattr(kind, name)) and method.__doc__
    if inspect.isroutine(method)
}
