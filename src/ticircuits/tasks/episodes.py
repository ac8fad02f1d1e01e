"""Sequences that hold a query, with what each token is to that query."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any, Self

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.errors import InputError, unknown
from ticircuits.tasks.answers import NO_CLASS, Answers
from ticircuits.tasks.fingerprints import fingerprints
from ticircuits.tasks.positions import Mask, Where, at_position, query_positions, role_masks
from ticircuits.tasks.prompts import Places, Words, from_text
from ticircuits.tasks.validation import check_answers, check_padding, check_tokens


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Episodes:
    """A batch of sequences, each with a query at which the model answers.

    They are values: `replace` gives a changed copy.

    Args:
        tokens: What the model reads: a tensor of vectors, or of the integers of a vocabulary.
        targets: The right output of each episode, where 0 marks one with no right answer. With
            `foils`, the right class, or a row of right classes filled up with -1.
        roles: Named tokens, each as a mask, an index into `tokens` for each episode, or one
            position, which counts within each prompt. The scores look for "matching_label" and
            "mirrored_label". "query" is added, and "other" for the tokens that are left.
        is_label: The positions that hold labels, if the tokens alternate.
        foils: A wrong class for each episode, or a row of them. The margin is the target's logit
            minus the foil's.
        attention_mask: 0 for padding, on either side, and 1 for real tokens.
        answer_at: Each episode's query, given as a role is. By default, its last real token.

    Attributes:
        rows: 0, 1, 2, ... The pieces from `chunks`, and those that a metric is given, keep the
            rows that they had in the whole.

    Examples:
        >>> mine = tic.Episodes(torch.randn(8, 5, 16), torch.ones(8), roles={"cue": 1})
        >>> list(mine.roles)
        ['cue', 'query', 'other']
    """

    tokens: Float[Tensor, "batch pos content"] | Int[Tensor, "batch pos"]
    targets: Shaped[Tensor, " batch *member"]
    foils: Int[Tensor, " batch *member"] | None
    attention_mask: Int[Tensor, "batch pos"] | None
    answer_at: Int[Tensor, " batch"]
    is_label: Bool[Tensor, " pos"] | None
    rows: Int[Tensor, " batch"]  # on the CPU, so that they can index a tensor on any device
    tokenizer: Any  # of their text, if they were made from any
    _roles: dict[str, Mask]  # without "query" and "other"
    _numbers: Int[Tensor, " batch"] | None  # those of the episodes that these are a changed copy of

    @checked
    def __init__(
        self,
        tokens: Float[Tensor, "batch pos content"] | Int[Tensor, "batch pos"],
        targets: Shaped[Tensor, " batch *member"],
        roles: Mapping[str, Where] | None = None,
        is_label: Bool[Tensor, " pos"] | None = None,
        *,
        foils: Int[Tensor, " batch *member"] | None = None,
        attention_mask: Shaped[Tensor, "batch pos"] | None = None,
        answer_at: Int[Tensor, " batch"] | int | None = None,
    ) -> None:
        check_tokens(tokens, is_label)
        check_answers(targets, foils, len(tokens))
        check_padding(tokens, attention_mask)
        real = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        if attention_mask is not None:
            real = attention_mask.to(tokens.device) != 0
        queries = query_positions(-1 if answer_at is None else answer_at, real)
        self._fill(
            tokens=tokens.detach(),
            targets=targets.detach().to(tokens.device),
            foils=None if foils is None else foils.to(tokens.device),
            attention_mask=None if attention_mask is None else real.long(),
            answer_at=queries,
            is_label=is_label,
            rows=torch.arange(len(tokens)),
            _roles=role_masks(roles or {}, real, queries),
        )

    def _fill(self, **values: Any) -> None:
        """The one way to set the fields. Those that are not given are None."""
        for field in fields(self):
            object.__setattr__(self, field.name, values.get(field.name))

    def _with(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, for values that need no check."""
        copy = object.__new__(type(self))
        copy._fill(**vars(self) | changes)
        return copy

    @classmethod
    @checked
    def from_text(
        cls,
        model: Any,
        prompts: Sequence[str],
        targets: Words,
        foils: Words,
        roles: Mapping[str, Places] | None = None,
    ) -> "Episodes":
        """Episodes from strings, each of which the model is to continue with one token.

        They are padded on the right, and open with one BOS token if `model.to_tokens` adds one.

        Args:
            model: From `language_model`, or a `HookedTransformer` with a tokenizer.
            prompts: Strings of any length.
            targets: The right answer: a word such as " Mary", a token's id, or a `set` of them,
                for all prompts; or a list with one such entry for each prompt. A word must be one
                token after its prompt. Several answers score the logsumexp of their logits.
            foils: The wrong answer, given in the same way.
            roles: For each name, a piece of text, or a list with one (or None) for each prompt.
                Text that occurs twice is refused unless it is numbered: ("John", 1) is the first
                "John", ("John", 2) the second and ("John", -1) the last. Where the text stands as
                a word, longer words that contain it do not count.

        Returns:
            Episodes whose query is each prompt's last token.

        Examples:
            >>> prompts = ["Mary and John met, and John waved to", "When Tom saw Ann, Tom ran to"]
            >>> roles = {"repeated": [("John", 2), ("Tom", 2)]}
            >>> tic.Episodes.from_text(  # doctest: +SKIP
            ...     gpt2, prompts, [" Mary", " Ann"], [" John", " Tom"], roles
            ... )
        """
        model = getattr(model, "model", model)
        episodes = Episodes(**from_text(model, prompts, targets, foils, roles))
        return episodes._with(tokenizer=model.tokenizer).to(model.W_U.device)

    def replace(self, **changes: Any) -> "Episodes":
        """A copy with some of the constructor's arguments changed, such as `tokens=`.

        It knows only what it is given, so counterfactuals such as `flip_links` do not apply to it.

        Args:
            changes: By name, any of the constructor's arguments.
        """
        names = ("tokens", "targets", "is_label", "foils", "attention_mask")
        given: dict[str, Any] = {name: getattr(self, name) for name in names}
        given["roles"] = self._roles
        if not torch.equal(self.role("query"), at_position(self.real_tokens, -1)):
            given["answer_at"] = self.answer_at
        copy = Episodes(**given | changes)._with(tokenizer=self.tokenizer)
        return copy._with(rows=self.rows, _numbers=self.numbers) if len(copy) == len(self) else copy

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} of {self.tokens.shape[1]} tokens, roles {list(self.roles)})"

    @checked
    def __getitem__(self, index: int | slice | Tensor) -> Self:
        """A subset. One episode keeps its batch axis."""
        rows = torch.arange(len(self))[index.cpu() if isinstance(index, Tensor) else index]
        if not rows.numel():
            raise InputError("That selection leaves no episodes.")
        return self.take(rows.reshape(-1))._with(rows=torch.arange(rows.numel()))

    def _by_episode(self) -> dict[str, Tensor]:
        """The tensors that have an entry for each episode."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return {name: tensor for name, tensor in tensors.items() if name != "is_label"}

    def take(self, index: Int[Tensor, " chosen"]) -> Self:
        # A subset that keeps its `rows`.
        tensors = {name: tensor[index] for name, tensor in self._by_episode().items()}
        return self._with(**tensors, _roles={n: mask[index] for n, mask in self._roles.items()})

    def after(self, others: "Episodes") -> Self:
        # With `rows` that go on from theirs.
        return self._with(rows=torch.arange(len(self)) + others.rows.max() + 1)

    def to(self, device: torch.device | str) -> Self:
        tensors = {name: tensor.to(device) for name, tensor in self._by_episode().items()}
        roles = {name: mask.to(device) for name, mask in self._roles.items()}
        return self._with(**tensors | {"rows": self.rows}, _roles=roles)

    def chunks(self, size: int) -> Iterator[Self]:
        if size < 1:
            raise InputError(f"A chunk holds at least 1 episode, not {size}.")
        if size >= len(self):
            return iter([self])
        return map(self.take, torch.arange(len(self)).split(size))

    # Tokens and answers

    @property
    def real_tokens(self) -> Mask:
        if self.attention_mask is None:
            return torch.ones(self.tokens.shape[:2], dtype=torch.bool, device=self.tokens.device)
        return self.attention_mask.bool()

    @property
    def fingerprints(self) -> Int[Tensor, " batch"]:
        """Equal for episodes that ask the same question, however they are ordered or padded."""
        real = self.real_tokens
        return fingerprints(self.tokens, real) + self.at_answer(real.flip(1).cumsum(1).flip(1)) - 1

    @property
    def numbers(self) -> Int[Tensor, " batch"]:
        """As `fingerprints`, but a changed copy keeps its number, and so its donor."""
        return self.fingerprints if self._numbers is None else self._numbers

    @property
    def answers(self) -> Answers:
        if self.foils is None:
            return Answers(self.targets.float().sign())
        sets = [each.reshape(len(self), -1).long() for each in (self.targets, self.foils)]
        size = max(each.shape[1] for each in sets)
        filled = [F.pad(each, (0, size - each.shape[1]), value=NO_CLASS) for each in sets]
        signs = torch.ones(len(self), device=self.tokens.device)
        return Answers(signs, torch.stack(filled, dim=1).squeeze(2))

    def at_answer(self, values: Shaped[Tensor, "batch pos *rest"]) -> Shaped[Tensor, "batch *rest"]:
        """Each episode's row at its query.

        Args:
            values: With a row for each token, such as logits or a residual stream.
        """
        rows = torch.arange(len(self), device=values.device)
        return values[rows, self.answer_at.to(values.device)]

    def token_names(self, episode: int = 0) -> list[str]:
        """Such as ["CD", "+1", ..., "BD?"], or the pieces of a text, or else the positions.

        Args:
            episode: Which one.
        """
        if self.tokenizer is None:
            return [str(position) for position in range(self.tokens.shape[1])]
        return [self.tokenizer.decode([token]) for token in self.tokens[episode].tolist()]

    # Roles

    @property
    def roles(self) -> Mapping[str, Mask]:
        positions = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        named = {**self._roles, "query": positions == self.answer_at[:, None]}
        other = self.real_tokens & ~torch.stack(list(named.values())).any(dim=0)
        return MappingProxyType({**named, "other": other})

    def find_role(self, name: str) -> Mask | None:
        return self.roles.get(name)

    def role(self, name: str) -> Mask:
        if (mask := self.find_role(name)) is None:
            raise unknown("role", name, self.roles)
        return mask

    def require_role(self, name: str) -> Mask:
        if not (mask := self.role(name)).any(dim=1).all():
            raise InputError(f"Some of these episodes have no '{name}' token.")
        return mask

    @checked
    def with_roles(self, roles: Mapping[str, Where]) -> Self:
        """The same episodes, with their tokens divided in another way.

        Args:
            roles: By name: a mask, an index for each episode, or one position.
        """
        return self._with(_roles=role_masks(roles, self.real_tokens, self.answer_at))

    # What analyses ask of any episodes. Those of our tasks know better answers.

    def about(self) -> pd.DataFrame:
        """A row for each episode, with its `target`. Sets of classes are numbered."""
        targets = self.targets.reshape(len(self), -1)
        if targets.shape[1] > 1:
            _, targets = targets.unique(dim=0, return_inverse=True)
        return pd.DataFrame({"target": targets.flatten().tolist()}).rename_axis("episode")

    def default_values(self) -> Float[Tensor, " batch"]:
        """What a probe reads, unless it is told."""
        if self.foils is not None:
            raise InputError("The targets of these episodes are classes, so pass values.")
        return self.targets

    def with_same_classes(self) -> Self:
        """Where classes stand for the answers at random, a mean over episodes would cancel them."""
        return self

    def balanced(self) -> list["Episodes"]:
        """All that a mean or a donor is taken from, if these are the reference."""
        has_answer = self.foils is not None or self.targets.any()
        if has_answer and (self.targets == self.targets[0]).all():
            raise InputError(
                "All the reference episodes have the same answer, so their mean or a donor would "
                "hand it back to the model. Add episodes with other answers, or use zero ablation "
                "or corrupt episodes."
            )
        return [self]

    def require_aligned(self, corrupt: "Episodes") -> None:
        if self.tokens.shape != corrupt.tokens.shape:
            raise InputError(
                f"The episodes are misaligned: the clean ones have shape {tuple(self.tokens.shape)}"
                f" and the corrupt ones {tuple(corrupt.tokens.shape)}."
            )
        for name in ("real_tokens", "answer_at"):
            if not torch.equal(getattr(self, name).cpu(), getattr(corrupt, name).cpu()):
                raise InputError(
                    "The episodes are misaligned: a clean one and its corrupt one differ in their "
                    "padding or their answer position."
                )

    def require_same_roles(self, corrupt: "Episodes", names: Sequence[str]) -> None:
        # A patch goes from a token to the same one of the other episode.
        for name in self._roles.keys() & corrupt._roles.keys() & set(names):
            if not torch.equal(self._roles[name].cpu(), corrupt._roles[name].cpu()):
                raise InputError(
                    f"The role '{name}' stands elsewhere in the corrupt episodes than in the clean "
                    "ones. Line the prompts up. To use the clean ones' tokens in both, pass "
                    "corrupt.with_roles({})."
                )
