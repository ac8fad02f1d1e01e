"""Sequences that end in a query, with what each token is to that query."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor

from ticircuits.config import Config, Pair, Task
from ticircuits.errors import InputError
from ticircuits.tasks.batch import PairBatch, separate_tokens
from ticircuits.tasks.world import World

Mask = Bool[Tensor, "batch pos"]
Where = Mask | Int[Tensor, " batch"] | int
MAX_EPISODE_FLOATS = 500_000_000


@dataclass(frozen=True)
class Origin:
    """The items and relations behind episodes of ours. The last item is a spare."""

    batch: PairBatch
    config: Config

    @property
    def task(self) -> Task:
        return self.config.task.build()


class Episodes:
    """A batch of sequences whose last token is the query.

    Args:
        tokens: What the model reads.
        targets: The right output of each episode. 0 marks an episode with no right answer.
        roles: Named tokens, each as a mask, a position for each episode, or one position.
            The scores look for "matching_label" and "mirrored_label". "query" is added, and
            "other" for the tokens that are left.
        is_label: The positions that hold labels, if the tokens alternate.
    """

    def __init__(
        self,
        tokens: Float[Tensor, "batch pos content"],
        targets: Float[Tensor, " batch"],
        roles: Mapping[str, Where] | None = None,
        is_label: Bool[Tensor, " pos"] | None = None,
        origin: Origin | None = None,
    ) -> None:
        if tokens.ndim != 3 or 0 in tokens.shape or not tokens.is_floating_point():
            raise InputError(
                "tokens should be floats of shape (batch, pos, content), even for one episode; "
                f"got {tokens.dtype} of shape {tuple(tokens.shape)}."
            )
        if targets.shape != tokens.shape[:1]:
            raise InputError(
                f"targets should have shape ({len(tokens)},), got {tuple(targets.shape)}."
            )
        if is_label is not None and (is_label.shape, is_label.dtype) != (
            tokens.shape[1:2],
            torch.bool,
        ):
            raise InputError(f"is_label should be a boolean mask of shape ({tokens.shape[1]},).")
        self.tokens, self.targets = tokens.detach(), targets.detach().to(tokens.device)
        self.is_label, self._origin = is_label, origin
        named = {name: where for name, where in (roles or {}).items() if name != "other"}
        self.roles = {
            name: self._mask(name, where) for name, where in {**named, "query": -1}.items()
        }
        self.roles["other"] = ~torch.stack(list(self.roles.values())).any(dim=0)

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
        batch, layout = origin.batch, origin.config.model
        tokens = separate_tokens(batch, layout)
        n_examples = batch.shown.shape[1]
        is_label = torch.arange(tokens.shape[1]) % 2 == 1 if layout.layout != "joined" else None
        roles = {}
        for name, wanted in (("matching", batch.asked), ("mirrored", batch.asked.flip(-1))):
            both = _example_tokens(
                (batch.shown == wanted).all(dim=2), (tokens.shape[1] - 1) // n_examples
            )
            if is_label is None:
                roles[f"{name}_label"] = both
            else:
                roles[f"{name}_pair"] = both & ~is_label.to(both.device)
                roles[f"{name}_label"] = both & is_label.to(both.device)
        return cls(tokens, batch.targets[:, 0], roles, is_label, origin)

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} of {self.tokens.shape[1]} tokens, roles {list(self.roles)})"

    def __getitem__(self, index: int | slice | Tensor) -> "Episodes":
        """A subset. One episode keeps its batch axis."""
        rows = torch.arange(len(self), device=self.tokens.device)[index].reshape(-1)
        origin = self._origin and replace(self._origin, batch=self._origin.batch[rows.cpu()])
        roles = {name: mask[rows] for name, mask in self.roles.items()}
        return Episodes(self.tokens[rows], self.targets[rows], roles, self.is_label, origin)

    def to(self, device: torch.device | str) -> "Episodes":
        return Episodes(
            self.tokens.to(device), self.targets, self.roles, self.is_label, self._origin
        )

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
            parts = ["".join(letters), f"{label:+.0f}"]
            names += [" ".join(parts)] if self.is_label is None else parts
        return [*names, f"{self.pairs[episode]}?"]

    def with_roles(self, roles: Mapping[str, Where]) -> "Episodes":
        """The same episodes, with their tokens divided in another way."""
        return Episodes(self.tokens, self.targets, roles, self.is_label, self._origin)

    def by_link(self, links: Mapping[str, Sequence[str]] | None = None) -> "Episodes":
        """Roles by relation shown ("AB", "BC", ...), or by named sets such as {"ends": [...]}."""
        task, shown = self.origin.task, self.origin.batch.shown.sort(dim=2).values
        links = links or {task.name(pair): [task.name(pair)] for pair in task.shown}
        roles = {}
        for role, names in links.items():
            wanted = torch.tensor(task.select(*names)).sort(dim=1).values
            chosen = (shown[:, :, None] == wanted).all(dim=3).any(dim=2)
            roles[role] = _example_tokens(chosen, (self.tokens.shape[1] - 1) // shown.shape[1])
        return self.with_roles(roles)


def _example_tokens(chosen: Bool[Tensor, "batch example"], tokens_each: int) -> Mask:
    return torch.nn.functional.pad(chosen.repeat_interleave(tokens_each, dim=1), (0, 1))


def draw_episodes(
    world: World, count: int, pairs: Sequence[Pair], source: str, generator: Generator
) -> Episodes:
    """The queries go round `pairs` in turn, each after a context of its own."""
    most = MAX_EPISODE_FLOATS // (world.config.n_tokens * world.config.d_content)
    if not 1 <= count <= most:
        raise InputError(f"Ask for 1 to {most:,} episodes, not {count:,}.")
    asked = world.pair_tensor(pairs)[torch.arange(count) % len(pairs), None]
    return Episodes.from_origin(Origin(world.pose(asked, generator, source, True), world.config))
