"""Sequences that end in a query, with what each token is to that query."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Generator, Tensor

from ticircuits.config import Layout, Pair, Task
from ticircuits.errors import InputError
from ticircuits.tasks.answers import Answers
from ticircuits.tasks.batch import PairBatch
from ticircuits.tasks.tokens import separate_tokens
from ticircuits.tasks.world import World

Mask = Bool[Tensor, "batch pos"]
Where = Mask | Int[Tensor, " batch"] | int
MAX_EPISODE_FLOATS = 500_000_000


@dataclass(frozen=True)
class Origin:
    """The items and relations behind episodes of ours. The last item is a spare."""

    batch: PairBatch
    task: Task
    layout: Layout
    source: str = "context"


def _answers(targets: Tensor, foils: Tensor | None, count: int) -> Answers:
    for name, given in (("targets", targets), ("foils", foils)):
        if given is not None and given.shape != (count,):
            raise InputError(f"{name} should have shape ({count},), got {tuple(given.shape)}.")
    if foils is None:
        if not targets.isfinite().all():
            raise InputError("targets hold NaN or infinity. Mark an unknown answer with 0.")
        return Answers(targets.float().sign())
    classes = torch.stack([targets, foils], dim=1)
    if classes.is_floating_point() or (classes < 0).any() or (targets == foils).any():
        raise InputError(
            "With foils, targets and foils are classes: integers from 0 that are never equal."
        )
    return Answers(torch.ones(count, device=targets.device), classes.long())


class Episodes:
    """A batch of sequences whose last token is the query.

    Args:
        tokens: What the model reads.
        targets: The right output of each episode, where 0 marks one with no right answer. With
            `foils`, the right class.
        roles: Named tokens, each as a mask, a position for each episode, or one position.
            The scores look for "matching_label" and "mirrored_label". "query" is added, and
            "other" for the tokens that are left.
        is_label: The positions that hold labels, if the tokens alternate.
        foils: A wrong class for each episode. The margin is the target's logit minus the foil's.

    Example:
        >>> episodes = Episodes(torch.randn(8, 5, 16), torch.ones(8), roles={"cue": 1})
        >>> list(episodes.roles)
        ['cue', 'query', 'other']
    """

    def __init__(
        self,
        tokens: Float[Tensor, "batch pos content"],
        targets: Shaped[Tensor, " batch"],
        roles: Mapping[str, Where] | None = None,
        is_label: Bool[Tensor, " pos"] | None = None,
        *,
        foils: Int[Tensor, " batch"] | None = None,
    ) -> None:
        if tokens.ndim != 3 or 0 in tokens.shape or not tokens.is_floating_point():
            raise InputError(
                "tokens should be floats of shape (batch, pos, content), even for one episode; "
                f"got {tokens.dtype} of shape {tuple(tokens.shape)}."
            )
        n_episodes, n_tokens = tokens.shape[:2]
        if is_label is not None and (is_label.shape, is_label.dtype) != ((n_tokens,), torch.bool):
            raise InputError(f"is_label should be a boolean mask of shape ({n_tokens},).")
        self.tokens, self.is_label = tokens.detach(), is_label
        self.targets = torch.as_tensor(targets, device=tokens.device).detach()
        self.foils = None if foils is None else torch.as_tensor(foils, device=tokens.device)
        self.answers = _answers(self.targets, self.foils, n_episodes)
        # An episode keeps its number in subsets and counterfactuals.
        self.numbers = torch.arange(n_episodes, device=tokens.device)
        self.roles = self._named(roles or {})
        self._origin: Origin | None = None

    def _named(self, roles: Mapping[str, Where]) -> dict[str, Mask]:
        given = {name: where for name, where in roles.items() if name != "other"}
        masks = {name: self._mask(name, where) for name, where in {**given, "query": -1}.items()}
        return {**masks, "other": ~torch.stack(list(masks.values())).any(dim=0)}

    def _mask(self, name: str, where: Where) -> Mask:
        shape, given = self.tokens.shape[:2], torch.as_tensor(where, device=self.tokens.device)
        if given.dtype == torch.bool and given.shape in (shape, shape[1:]):
            return given.expand(shape)
        is_index = given.dtype in (torch.int32, torch.int64) and given.shape in ((), shape[:1])
        if is_index and bool(((-shape[1] <= given) & (given < shape[1])).all()):
            positions = torch.arange(shape[1], device=given.device)
            return (positions == (given % shape[1])[..., None]).expand(shape)
        raise InputError(
            f"The role '{name}' should be a boolean mask of shape {tuple(shape)}, or positions "
            f"below {shape[1]}; got {given.dtype} of shape {tuple(given.shape)}."
        )

    @classmethod
    def from_origin(cls, origin: Origin) -> "Episodes":
        batch, layout = origin.batch, origin.layout
        roles = {}
        for name, wanted in (("matching", batch.asked), ("mirrored", batch.asked.flip(-1))):
            shows_it = (batch.shown == wanted).all(dim=2)
            for part in layout.separate_parts:
                roles[f"{name}_{part}"] = layout.mask(shows_it, (part,))
        every = torch.ones_like(shows_it[:1])
        is_label = layout.mask(every, ("label",))[0] if "pair" in layout.separate_parts else None
        episodes = cls(separate_tokens(batch, layout), batch.targets[:, 0], roles, is_label)
        episodes._origin = origin
        if batch.classes is not None:
            episodes.answers = replace(episodes.answers, classes=batch.classes)
            right, wrong = (batch.as_classes(sign * batch.targets)[:, 0] for sign in (1, -1))
            no_answer = batch.targets[:, 0] == 0
            episodes.targets = right.masked_fill(no_answer, -1)
            episodes.foils = wrong.masked_fill(no_answer, -1)
        return episodes

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} of {self.tokens.shape[1]} tokens, roles {list(self.roles)})"

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Episodes":
        """A copy, with a change to everything that has a row for each episode."""
        new, classes = copy.copy(self), self.answers.classes
        new.tokens, new.targets, new.numbers = map(
            change, (self.tokens, self.targets, self.numbers)
        )
        new.foils = None if self.foils is None else change(self.foils)
        new.answers = Answers(
            change(self.answers.signs), None if classes is None else change(classes)
        )
        new.roles = {name: change(mask) for name, mask in self.roles.items()}
        return new

    def __getitem__(self, index: int | slice | Tensor) -> "Episodes":
        """A subset. One episode keeps its batch axis."""
        rows = torch.arange(len(self), device=self.tokens.device)[index].reshape(-1)
        if not len(rows):
            raise InputError("That selection leaves no episodes.")
        subset = self._map(lambda tensor: tensor[rows])
        subset._origin = self._origin and replace(self.origin, batch=self.origin.batch[rows.cpu()])
        return subset

    def to(self, device: torch.device | str) -> "Episodes":
        return self._map(lambda tensor: tensor.to(device))

    def chunks(self, size: int) -> Iterator["Episodes"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    @property
    def has_origin(self) -> bool:
        return self._origin is not None

    @property
    def origin(self) -> Origin:
        if self._origin is None:
            raise InputError("This needs episodes from `run.episodes`, which know their items.")
        return self._origin

    def _asked(self) -> list[Pair]:
        return [(first, second) for first, second in self.origin.batch.asked[:, 0].tolist()]

    @property
    def pairs(self) -> list[str]:
        """The query of each episode, such as "BD"."""
        return [self.origin.task.name(pair) for pair in self._asked()]

    @property
    def groups(self) -> list[str]:
        return [self.origin.task.group(pair) for pair in self._asked()]

    @property
    def signed_distances(self) -> Float[Tensor, " batch"]:
        return torch.tensor([self.origin.task.signed_distance(p) for p in self._asked()]).float()

    def token_names(self, episode: int = 0) -> list[str]:
        """Such as ["CD", "+1", "BA", "-1", ..., "BD?"]. Your own tokens are named by position."""
        if self._origin is None:
            return [str(position) for position in range(self.tokens.shape[1])]
        batch, task = self.origin.batch, self.origin.task
        spare, names = batch.vectors.shape[1] - 1, []
        for pair, label in zip(batch.shown[episode].tolist(), batch.labels[episode], strict=True):
            letters = ("*" if item == spare else task.name([item]) for item in pair)
            names += self.origin.layout.token_names("".join(letters), f"{label:+.0f}")
        return [*names, f"{self.pairs[episode]}?"]

    def with_roles(self, roles: Mapping[str, Where]) -> "Episodes":
        """The same episodes, with their tokens divided in another way."""
        divided = copy.copy(self)
        divided.roles = self._named(roles)
        return divided

    def by_link(self, links: Mapping[str, Sequence[str]] | None = None) -> "Episodes":
        """Roles by relation shown ("AB", "BC", ...), or by named sets such as {"ends": [...]}."""
        task, shown = self.origin.task, self.origin.batch.shown.sort(dim=2).values
        links = links or {task.name(pair): [task.name(pair)] for pair in task.shown}
        roles = {}
        for role, names in links.items():
            wanted = torch.tensor(task.select(*names)).sort(dim=1).values
            chosen = (shown[:, :, None] == wanted).all(dim=3).any(dim=2)
            roles[role] = self.origin.layout.mask(chosen)
        return self.with_roles(roles)


def draw_episodes(
    world: World, count: int, pairs: Sequence[Pair], source: str, generator: Generator
) -> Episodes:
    """The queries go round `pairs` in turn, each after a context of its own."""
    layout = world.config.layout
    most = MAX_EPISODE_FLOATS // (layout.n_tokens(world.n_examples(source)) * layout.d_token)
    if not 1 <= count <= most:
        raise InputError(f"Ask for 1 to {most:,} episodes, not {count:,}.")
    asked = world.pair_tensor(pairs)[torch.arange(count) % len(pairs), None]
    batch = world.pose(asked, generator, source, spare=True)
    return Episodes.from_origin(Origin(batch, world.task, layout, source))
