"""Episodes of our tasks, which know the items and relations behind their tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from ticircuits.boundary import checked
from ticircuits.config import Pair, Task
from ticircuits.errors import InputError
from ticircuits.tasks import roles as divide
from ticircuits.tasks.answers import NO_CLASS, Answers
from ticircuits.tasks.batch import PairBatch
from ticircuits.tasks.episodes import Episodes
from ticircuits.tasks.layouts import AnyLayout
from ticircuits.tasks.positions import Mask, Where
from ticircuits.tasks.world import World

MAX_EPISODE_FLOATS = 500_000_000
Division = Callable[[divide.Shown, divide.Asked, AnyLayout], divide.Roles]


@dataclass(frozen=True)
class Origin:
    """What episodes were made from. The batch's last item is a spare, which nothing shows."""

    batch: PairBatch
    task: Task
    layout: AnyLayout
    source: str
    pool: Float[Tensor, "item width"]  # where further strangers come from
    first_stranger: int
    hierarchy: Tensor = field(default_factory=lambda: torch.empty(0))  # in its run's weights
    extrapolate: bool = False

    def roles(self, division: Division) -> divide.Roles:
        roles = division(self.batch.shown, self.batch.asked, self.layout)
        if (items := self.layout.query_items(self.batch.shown.shape[1])) is not None:
            roles["query_items"] = items.expand(len(self.batch), -1)
        return roles


def draw_origin(
    world: World,
    layout: AnyLayout,
    count: int,
    pairs: str | Sequence[str],
    source: str,
    generator: Generator,
) -> Origin:
    """The queries go round `pairs` in turn, each after a context of its own."""
    most = MAX_EPISODE_FLOATS // (
        layout.n_tokens(world.n_examples(source)) * 2 * world.pool.shape[1]
    )
    if not 1 <= count <= most:
        raise InputError(f"Ask for 1 to {most:,} episodes, not {count:,}.")
    chosen = world.pair_tensor(world.task.select(pairs))
    asked = chosen[torch.arange(count) % len(chosen), None]
    batch = world.pose(asked, generator, source, spare=True)
    return Origin(batch, world.task, layout, source, world.pool, batch.vectors.shape[1] - 1)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class TaskEpisodes(Episodes):
    """What `run.episodes` returns: `Episodes` that know their pairs, and have counterfactuals.

    Examples:
        >>> drawn = run.episodes(2, ["BD", "AB"])
        >>> drawn.pairs, drawn.groups, list(drawn.by_part().roles)
        (['BD', 'AB'], ['inner', 'adjacent'], ['pair', 'label', 'query', 'other'])
    """

    origin: Origin
    _classes: Int[Tensor, "batch 2"] | None  # those that stand for +1 and -1
    _division: Division | None  # if the roles follow the query, the rule that gives them

    def __init__(self, origin: Origin, division: Division = divide.recall_roles) -> None:
        batch, layout = origin.batch, origin.layout
        tokens, classes = layout.encode(batch)
        targets, foils = batch.targets[:, 0].clone(), None
        if classes is not None:
            right_first = classes.where(batch.targets > 0, classes.flip(1))
            targets, foils = right_first.masked_fill(batch.targets == 0, NO_CLASS).unbind(dim=1)
        every = torch.ones(1, batch.shown.shape[1], dtype=torch.bool)
        self._fill(
            tokens=tokens,
            targets=targets,
            foils=foils,
            attention_mask=None if tokens.is_floating_point() else torch.ones_like(tokens),
            answer_at=torch.full((len(tokens),), tokens.shape[1] - 1),
            is_label=layout.mask(every, ("label",))[0] if "pair" in layout.separate_parts else None,
            rows=torch.arange(len(tokens)),
            tokenizer=layout.tokenizer,
            origin=origin,
            _roles=origin.roles(division),
            _numbers=batch.numbers,
            _classes=classes,
            _division=division,
        )

    def take(self, index: Int[Tensor, " chosen"]) -> Self:
        origin = replace(self.origin, batch=self.origin.batch[index])
        return super().take(index)._with(origin=origin)

    def changed(self, **changes: Tensor) -> Self:
        # Made anew from a batch with some fields changed. Roles, rows and numbers stay.
        unedited = type(self)(self.origin)
        for name in ("tokens", "targets"):
            if not torch.equal(getattr(self, name).cpu(), getattr(unedited, name)):
                raise InputError(
                    f"The {name} of these episodes were edited, so a counterfactual made from "
                    "their items would drop the edit. Make it first, and edit both afterwards."
                )
        origin = replace(self.origin, batch=replace(self.origin.batch, **changes))
        new = type(self)(origin).to(self.tokens.device)._with(rows=self.rows, _numbers=self.numbers)
        if "asked" in changes and self._division is not None:
            return new._divided(self._division)
        return new._with(_roles=self._roles, _division=self._division)

    def reversed(self) -> Self:
        batch = self.origin.batch
        return self.changed(asked=batch.asked.flip(-1), targets=-batch.targets)

    @property
    def answers(self) -> Answers:
        if self._classes is None or self.foils is None:
            return super().answers
        given = torch.stack([self.targets, self.foils], dim=1)
        is_plus, is_minus = ((g == self._classes).all(dim=1) for g in (given, given.flip(1)))
        return Answers(is_plus.float() - is_minus.float(), self._classes)

    def _of_each_query(self, describe: Callable[[Pair], Any]) -> list[Any]:
        return [describe((left, right)) for left, right in self.origin.batch.asked[:, 0].tolist()]

    @property
    def pairs(self) -> list[str]:
        """The query of each episode, such as "BD"."""
        return self._of_each_query(self.origin.task.name)

    @property
    def groups(self) -> list[str]:
        """The group of each query, such as "inner"."""
        return self._of_each_query(self.origin.task.group)

    @property
    def signed_distances(self) -> Float[Tensor, " batch"]:
        """How far each query's first item is above its second."""
        return torch.tensor(self._of_each_query(self.origin.task.signed_distance)).float()

    def token_names(self, episode: int = 0) -> list[str]:
        if self.tokenizer is not None:
            return super().token_names(episode)
        origin, task, batch = self.origin, self.origin.task, self.origin.batch

        def letter(item: int) -> str:
            is_stranger = item >= origin.first_stranger
            return "*" + "′" * (item - origin.first_stranger) if is_stranger else task.name([item])

        pairs = ["".join(map(letter, pair)) for pair in batch.shown[episode].tolist()]
        labels = [f"{label:+.0f}" for label in batch.labels[episode]]
        return origin.layout.token_names(list(zip(pairs, labels, strict=True)), self.pairs[episode])

    # Roles

    def _divided(self, division: Division) -> Self:
        roles = self.origin.roles(division)
        return self.with_roles(roles)._with(_division=division)

    def with_roles(self, roles: Mapping[str, Where]) -> Self:
        return super().with_roles(roles)._with(_division=None)

    def find_role(self, name: str) -> Mask | None:
        # The parts and the usual roles can be named, however the tokens are now divided.
        mask = super().find_role(name)
        for division in (divide.part_roles, divide.recall_roles):
            if mask is None:
                mask = self.origin.roles(division).get(name)
        return None if mask is None else mask.to(self.tokens.device)

    def by_part(self) -> Self:
        """The roles "pair" and "label", for all the examples alike."""
        return self._divided(divide.part_roles)

    @checked
    def by_link(self, links: Mapping[str, Sequence[str]] | None = None) -> Self:
        """Roles by the relation that an example shows: "AB", "BC", ...

        Args:
            links: Named sets of relations, such as {"ends": ["AB", "FG"]}. By default, each alone.
        """
        task = self.origin.task
        return self.with_roles(
            self.origin.roles(
                lambda shown, _, layout: divide.link_roles(shown, task, links, layout)
            )
        )

    def by_item(self) -> Self:
        """Roles for the examples that share one item with the query.

        For the query BD, "first_left_label" is the label of BA or BC, where its first item stands
        on the left, and "second_right_pair" is the pair CD or ED.
        """
        return self._divided(divide.item_roles)

    def by_hops(self) -> Self:
        """Roles by the links between an example and the query: "hop_0_label" shares an item."""
        return self._divided(divide.hop_roles)

    # What analyses ask

    def about(self) -> pd.DataFrame:
        columns = {
            "target": self.answers.signs.tolist(),
            "pair": self.pairs,
            "group": self.groups,
            "signed_distance": self.signed_distances.tolist(),
        }
        return pd.DataFrame(columns).rename_axis("episode")

    def default_values(self) -> Float[Tensor, " batch"]:
        if not self.answers.signs.all():
            raise InputError("Undetermined pairs have no signed distance. Leave them out.")
        return self.signed_distances

    def with_same_classes(self) -> Self:
        if self.origin.batch.classes is None:
            return self
        return self.changed(classes=torch.arange(2).expand(len(self), 2))

    def balanced(self) -> list[Episodes]:
        return [self] if self.answers.signs.sum() == 0 else [self, self.reversed()]

    def require_same_roles(self, corrupt: Episodes, names: Sequence[str]) -> None:
        # Roles that follow the query move when it is reversed, and the clean ones then serve.
        if self._division is None:
            super().require_same_roles(corrupt, names)

    def require_aligned(self, corrupt: Episodes) -> None:
        super().require_aligned(corrupt)
        if not isinstance(corrupt, TaskEpisodes):
            return
        ours, theirs = self.origin.batch.shown, corrupt.origin.batch.shown
        has_stranger = torch.maximum(ours, theirs) >= self.origin.first_stranger
        if not ((ours == theirs) | has_stranger).all():
            raise InputError(
                "The episodes are misaligned: their contexts are in different orders. Make the "
                "corrupt ones from the clean ones, with a counterfactual such as reverse_query."
            )
