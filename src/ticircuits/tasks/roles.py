"""Ways to divide the tokens of a context, by what each example is to the query."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.config import Layout, Task
from ticircuits.tasks.layouts import AnyLayout

Shown = Int[Tensor, "batch example 2"]
Asked = Int[Tensor, "batch 1 2"]
Roles = dict[str, Bool[Tensor, "batch pos"]]
_ITEMS, _SLOTS = ("first", "second"), ("left", "right")


def _by_part(
    examples: Mapping[str, Bool[Tensor, "batch example"]], layout: AnyLayout | Layout
) -> Roles:
    return {
        f"{name}_{part}": layout.mask(chosen, (part,))
        for name, chosen in examples.items()
        for part in layout.separate_parts
    }


def part_roles(shown: Shown, asked: Asked, layout: AnyLayout | Layout) -> Roles:
    every = torch.ones(shown.shape[:2], dtype=torch.bool)
    return {part: layout.mask(every, (part,)) for part in layout.separate_parts}


def recall_roles(shown: Shown, asked: Asked, layout: AnyLayout | Layout) -> Roles:
    orders = {"matching": asked, "mirrored": asked.flip(-1)}
    return _by_part({name: (shown == pair).all(dim=2) for name, pair in orders.items()}, layout)


def item_roles(shown: Shown, asked: Asked, layout: AnyLayout) -> Roles:
    """Examples that hold just one of the query's items, by which item and in which slot."""
    holds = shown[:, :, None] == asked[..., None]  # batch, example, the query's item, slot
    just_one = holds.sum(dim=(2, 3)) == 1
    examples = {
        f"{item}_{slot}": holds[:, :, i, s] & just_one
        for i, item in enumerate(_ITEMS)
        for s, slot in enumerate(_SLOTS)
    }
    return recall_roles(shown, asked, layout) | _by_part(examples, layout)


def hop_roles(shown: Shown, asked: Asked, layout: AnyLayout) -> Roles:
    """Examples by the shown links that lie between them and the nearer of the query's items."""
    n_items = int(max(shown.max(), asked.max())) + 1
    reached = torch.zeros(len(shown), n_items, dtype=torch.bool).scatter(1, asked[:, 0], True)
    seen, examples = torch.zeros(shown.shape[:2], dtype=torch.bool), dict[str, Tensor]()
    while (new := reached.gather(1, shown.flatten(1)).view_as(shown).any(dim=2) & ~seen).any():
        examples[f"hop_{len(examples)}"], seen = new, seen | new
        holds = shown[..., None] == torch.arange(n_items)
        reached = reached | (holds & new[..., None, None]).flatten(1, 2).any(dim=1)
    return _by_part(examples, layout)


def link_roles(
    shown: Shown, task: Task, links: Mapping[str, Sequence[str]] | None, layout: AnyLayout
) -> Roles:
    links = links or {task.name(pair): [task.name(pair)] for pair in task.shown}
    roles = {}
    for role, names in links.items():
        wanted = torch.tensor(task.select(names)).sort(dim=1).values
        is_one = (shown.sort(dim=2).values[:, :, None] == wanted).all(dim=3).any(dim=2)
        roles[role] = layout.mask(is_one)
    return roles
