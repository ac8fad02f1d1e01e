"""Sequences that hold a query, with what each token is to that query."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Generator, Tensor

from ticircuits.config import Layout, Pair, Task
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import roles as divide
from ticircuits.tasks.answers import Answers
from ticircuits.tasks.batch import PairBatch
from ticircuits.tasks.tokens import separate_tokens
from ticircuits.tasks.world import World

Mask = Bool[Tensor, "batch pos"]
Where = Mask | Int[Tensor, " batch"] | int
MAX_EPISODE_FLOATS = 500_000_000
_WHOLE_NUMBERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Origin:
    """The items and relations behind episodes of ours. The last item is a spare."""

    batch: PairBatch
    task: Task
    layout: Layout | divide.Text
    source: str = "context"
    hierarchy: Tensor = field(default_factory=lambda: torch.empty(0))  # in its run's weights
    extrapolate: bool = False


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


def _check_tokens(tokens: Tensor) -> None:
    are_vectors = tokens.ndim == 3 and tokens.is_floating_point()
    are_ids = tokens.ndim == 2 and tokens.dtype in _WHOLE_NUMBERS
    if 0 in tokens.shape or not (are_vectors or are_ids):
        raise InputError(
            "tokens should be floats of shape (batch, pos, content) or integers of shape "
            f"(batch, pos), even for one episode; got {tokens.dtype}, {tuple(tokens.shape)}."
        )
    if not tokens.sum().isfinite() or (are_ids and tokens.min() < 0):
        raise InputError("tokens hold NaN, infinity or a negative id.")


def _real_tokens(tokens: Tensor, mask: Tensor | None) -> Mask:
    if mask is None:
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    if tokens.is_floating_point():
        raise InputError("attention_mask is for integer tokens. Vectors have no padding.")
    real = torch.as_tensor(mask, device=tokens.device).bool()
    if real.shape != tokens.shape or not real.any(dim=1).all():
        raise InputError(
            f"attention_mask should have shape {tuple(tokens.shape)}, with a token in every row."
        )
    return real


class Episodes:
    """A batch of sequences, each with a query at which the model answers.

    Args:
        tokens: What the model reads: vectors, or the integers of a vocabulary.
        targets: The right output of each episode, where 0 marks one with no right answer. With
            `foils`, the right class.
        roles: Named tokens, each as a mask, a position for each episode, or one position.
            The scores look for "matching_label" and "mirrored_label". "query" is added, and
            "other" for the tokens that are left.
        is_label: The positions that hold labels, if the tokens alternate.
        foils: A wrong class for each episode. The margin is the target's logit minus the foil's.
        attention_mask: 0 for padding, on either side, and 1 for real tokens.
        answer_at: The position of each episode's query. By default, its last real token.

    Examples:
        >>> mine = tic.Episodes(torch.randn(8, 5, 16), torch.ones(8), roles={"cue": 1})
        >>> list(mine.roles)
        ['cue', 'query', 'other']
    """

    def __init__(
        self,
        tokens: Float[Tensor, "batch pos content"] | Int[Tensor, "batch pos"],
        targets: Shaped[Tensor, " batch"],
        roles: Mapping[str, Where] | None = None,
        is_label: Bool[Tensor, " pos"] | None = None,
        *,
        foils: Int[Tensor, " batch"] | None = None,
        attention_mask: Shaped[Tensor, "batch pos"] | None = None,
        answer_at: Int[Tensor, " batch"] | int | None = None,
    ) -> None:
        _check_tokens(tokens)
        n_episodes, n_tokens = tokens.shape[:2]
        if is_label is not None and (is_label.shape, is_label.dtype) != ((n_tokens,), torch.bool):
            raise InputError(f"is_label should be a boolean mask of shape ({n_tokens},).")
        self.tokens, self.is_label = tokens.detach(), is_label
        self.targets = torch.as_tensor(targets, device=tokens.device).detach()
        self.foils = None if foils is None else torch.as_tensor(foils, device=tokens.device)
        self.answers = _answers(self.targets, self.foils, n_episodes)
        self.real_tokens = _real_tokens(tokens, attention_mask)
        self._is_padded = not self.real_tokens.all()
        self.answer_at = self.real_tokens.cumsum(dim=1).argmax(dim=1)
        if answer_at is not None:
            query = self._mask("answer_at", answer_at)
            if (query.sum(dim=1) != 1).any():
                raise InputError("answer_at should give one position for each episode.")
            self.answer_at = query.int().argmax(dim=1)
        # An episode keeps its number in subsets and counterfactuals.
        self.numbers = torch.arange(n_episodes, device=tokens.device)
        self.roles = self._named(roles or {})
        self._origin: Origin | None = None

    def _named(self, roles: Mapping[str, Where]) -> dict[str, Mask]:
        given = {name: where for name, where in roles.items() if name != "other"}
        masks = {n: self._mask(n, where) for n, where in {**given, "query": self.answer_at}.items()}
        if "query" in given and not torch.equal(
            self._mask("query", given["query"]), masks["query"]
        ):
            raise InputError("The role 'query' is where the model answers. Set it with answer_at.")
        return {**masks, "other": self.real_tokens & ~torch.stack(list(masks.values())).any(dim=0)}

    def _mask(self, name: str, where: Where) -> Mask:
        shape, given = self.tokens.shape[:2], torch.as_tensor(where, device=self.tokens.device)
        is_index = given.dtype in _WHOLE_NUMBERS and given.shape in ((), shape[:1])
        if given.dtype == torch.bool and given.shape in (shape, shape[1:]):
            mask = given.expand(shape)
        elif is_index and bool(((-shape[1] <= given) & (given < shape[1])).all()):
            positions = torch.arange(shape[1], device=given.device)
            mask = (positions == (given % shape[1])[..., None]).expand(shape)
        else:
            raise InputError(
                f"The role '{name}' should be a boolean mask of shape {tuple(shape)}, or positions "
                f"below {shape[1]}; got {given.dtype} of shape {tuple(given.shape)}."
            )
        if self._is_padded and (mask & ~self.real_tokens).any():
            raise InputError(f"'{name}' points at padding. Positions count padding too.")
        return mask

    @classmethod
    def from_origin(cls, origin: Origin) -> "Episodes":
        batch, layout = origin.batch, origin.layout
        roles, n_examples = (
            divide.recall_roles(batch.shown, batch.asked, layout),
            batch.shown.shape[1],
        )
        if isinstance(layout, Layout):
            tokens, answers = separate_tokens(batch, layout), batch.answers.map(lambda t: t[:, 0])
        else:
            (tokens, answers), roles = layout.encode(batch), roles | layout.other_roles(n_examples)
        every = torch.ones(1, n_examples, dtype=torch.bool)
        is_label = layout.mask(every, ("label",))[0] if "pair" in layout.separate_parts else None
        episodes = cls(tokens, batch.targets[:, 0], roles, is_label)
        episodes.answers, episodes._origin = answers, origin
        if answers.classes is not None:
            right_first = answers.classes.where(answers.signs[:, None] > 0, answers.classes.flip(1))
            right_first = right_first.masked_fill(answers.signs[:, None] == 0, -1)
            episodes.targets, episodes.foils = right_first.unbind(dim=1)
        return episodes

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} of {self.tokens.shape[1]} tokens, roles {list(self.roles)})"

    @property
    def attention_mask(self) -> Int[Tensor, "batch pos"] | None:
        return self.real_tokens.long() if self._is_padded else None

    def at_answer(self, values: Shaped[Tensor, "batch pos *rest"]) -> Shaped[Tensor, "batch *rest"]:
        """Each episode's row at its query."""
        return values[
            torch.arange(len(self), device=values.device), self.answer_at.to(values.device)
        ]

    def require_role(self, role: str) -> Mask:
        require_choice("role", role, self.roles)
        if not self.roles[role].any(dim=1).all():
            raise InputError(f"Some of these episodes have no '{role}' token.")
        return self.roles[role]

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Episodes":
        """A copy, with a change to everything that has a row for each episode."""
        new = copy.copy(self)
        for name in ("tokens", "targets", "foils", "numbers", "real_tokens", "answer_at"):
            if (tensor := getattr(self, name)) is not None:
                setattr(new, name, change(tensor))
        new.answers = self.answers.map(change)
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
        if size >= len(self):
            return iter([self])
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
        batch, task, layout = self.origin.batch, self.origin.task, self.origin.layout
        if not isinstance(layout, Layout):
            return layout.names(self.tokens[episode])
        spare, names = batch.vectors.shape[1] - 1, []
        for pair, label in zip(batch.shown[episode].tolist(), batch.labels[episode], strict=True):
            letters = ("*" if item == spare else task.name([item]) for item in pair)
            names += layout.token_names("".join(letters), f"{label:+.0f}")
        return [*names, f"{self.pairs[episode]}?"]

    def with_roles(self, roles: Mapping[str, Where]) -> "Episodes":
        """The same episodes, with their tokens divided in another way."""
        divided = copy.copy(self)
        divided.roles = self._named(roles)
        return divided

    def by_link(self, links: Mapping[str, Sequence[str]] | None = None) -> "Episodes":
        """Roles by relation shown ("AB", "BC", ...), or by named sets such as {"ends": [...]}."""
        origin = self.origin
        return self.with_roles(
            divide.link_roles(origin.batch.shown, origin.task, links, origin.layout)
        )

    def by_item(self) -> "Episodes":
        """Roles for the examples that share one item with the query.

        For the query BD, "first_left_label" is the label of BA or BC, where its first item stands
        on the left, and "second_right_pair" is the pair CD or ED.
        """
        batch = self.origin.batch
        return self.with_roles(divide.item_roles(batch.shown, batch.asked, self.origin.layout))

    def by_hops(self) -> "Episodes":
        """Roles by the links between an example and the query: "hop_0_label" shares an item."""
        batch = self.origin.batch
        return self.with_roles(divide.hop_roles(batch.shown, batch.asked, self.origin.layout))


def draw_origin(
    world: World, count: int, pairs: Sequence[Pair], source: str, generator: Generator
) -> Origin:
    """The queries go round `pairs` in turn, each after a context of its own."""
    layout = world.config.layout
    most = MAX_EPISODE_FLOATS // (layout.n_tokens(world.n_examples(source)) * layout.d_token)
    if not 1 <= count <= most:
        raise InputError(f"Ask for 1 to {most:,} episodes, not {count:,}.")
    asked = world.pair_tensor(pairs)[torch.arange(count) % len(pairs), None]
    return Origin(world.pose(asked, generator, source, spare=True), world.task, layout, source)
