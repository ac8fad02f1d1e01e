"""Sequences that hold a query, with what each token is to that query."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.errors import FrozenError, InputError, unknown
from ticircuits.tasks.answers import NO_CLASS, Answers
from ticircuits.tasks.fingerprints import fingerprints
from ticircuits.tasks.prompts import Places, Words, from_text
from ticircuits.tasks.validation import (
    Mask,
    Where,
    as_mask,
    check_answers,
    check_padding,
    check_tokens,
)

# Where one answer has more than this share, the mean over the episodes is much that answer.
_LOPSIDED = 0.8


class Episodes:
    """A batch of sequences, each with a query at which the model answers.

    They are values: `replace` gives a changed copy.

    Args:
        tokens: What the model reads: a tensor of vectors, or of the integers of a vocabulary.
        targets: The right output of each episode, where 0 marks one with no right answer. With
            `foils`, the right class, or a row of right classes filled up with -1.
        roles: Named tokens, each as a mask, a position for each episode, or one position.
            The scores look for "matching_label" and "mirrored_label". "query" is added, and
            "other" for the tokens that are left.
        is_label: The positions that hold labels, if the tokens alternate.
        foils: A wrong class for each episode, or a row of them. The margin is the target's logit
            minus the foil's.
        attention_mask: 0 for padding, on either side, and 1 for real tokens.
        answer_at: The position of each episode's query. By default, its last real token.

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
    _roles: dict[str, Mask]
    _numbers: Int[Tensor, " batch"] | None = None
    # What made them, where a subclass knows it.
    origin: Any = None
    tokenizer: Any = None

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
        vars(self).update(
            tokens=tokens.detach(),
            targets=targets.detach().to(tokens.device),
            foils=None if foils is None else foils.to(tokens.device),
            attention_mask=None
            if attention_mask is None
            else attention_mask.to(tokens).ne(0).long(),
            is_label=is_label,
            _roles={},
        )
        real = self.real_tokens
        last = real.cumsum(dim=1).argmax(dim=1)
        query = as_mask("answer_at", last if answer_at is None else answer_at, real)
        if (query.sum(dim=1) != 1).any():
            raise InputError("answer_at should give one position for each episode.")
        vars(self).update(answer_at=query.int().argmax(dim=1))
        vars(self).update(_roles=self._masks(roles or {}))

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
        return Episodes(**from_text(model, prompts, targets, foils, roles))

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenError(f"Episodes cannot be changed. Use episodes.replace({name}=...).")

    def _with(self, **fields: Any) -> Self:
        new = copy.copy(self)
        vars(new).update(fields)
        return new

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy, with a change to everything that has a row for each episode."""
        rows = {
            name: change(value)
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and name != "is_label"
        }
        return self._with(**rows, _roles={name: change(m) for name, m in self._roles.items()})

    def replace(self, **changes: Any) -> "Episodes":
        """A copy with some of the constructor's arguments changed, such as `tokens=`.

        It knows only what it is given, so counterfactuals such as `flip_links` do not apply to it.

        Args:
            changes: By name, any of the constructor's arguments.
        """
        fields = ("tokens", "targets", "is_label", "foils", "attention_mask", "answer_at")
        given: dict[str, Any] = {name: getattr(self, name) for name in fields}
        return Episodes(**{**given, "roles": self._roles, **changes})._with(_numbers=self.numbers)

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
        return self._subset(rows.reshape(-1))

    def _subset(self, rows: Int[Tensor, " chosen"]) -> Self:
        return self._map(lambda tensor: tensor[rows])

    def to(self, device: torch.device | str) -> Self:
        return self._map(lambda tensor: tensor.to(device))

    def chunks(self, size: int) -> Iterator[Self]:
        if size < 1:
            raise InputError(f"A chunk holds at least 1 episode, not {size}.")
        if size >= len(self):
            return iter([self])
        return (self[start : start + size] for start in range(0, len(self), size))

    def followed_by(self, others: "Episodes") -> "Episodes":
        # Both in one batch. They have one length, and the same roles.
        def both(name: str) -> Tensor | None:
            ours = getattr(self, name)
            return None if ours is None else torch.cat([ours, getattr(others, name)])

        fields = ("tokens", "targets", "foils", "attention_mask", "answer_at")
        roles = {name: torch.cat([m, others._roles[name]]) for name, m in self._roles.items()}
        return self.replace()._with(
            **{name: both(name) for name in fields}, _numbers=both("numbers"), _roles=roles
        )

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
        """As `fingerprints`, but a changed copy keeps the number of the episode that it was."""
        return self.fingerprints if self._numbers is None else self._numbers

    def numbered(self, numbers: Int[Tensor, " batch"]) -> Self:
        return self._with(_numbers=numbers.to(self.tokens.device))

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
        """Such as ["CD", "+1", "BA", "-1", ..., "BD?"]. Your own tokens are named by position.

        Args:
            episode: Which one.
        """
        return [str(position) for position in range(self.tokens.shape[1])]

    # Roles

    def _masks(self, roles: Mapping[str, Where]) -> dict[str, Mask]:
        real = self.real_tokens
        masks = {name: as_mask(name, where, real) for name, where in roles.items()}
        query = as_mask("query", self.answer_at, real)
        if not torch.equal(masks.pop("query", query), query):
            raise InputError("The role 'query' is where the model answers. Set it with answer_at.")
        other = masks.pop("other", None)
        if other is not None and not torch.equal(other, self._with(_roles=masks).roles["other"]):
            raise InputError("The role 'other' is the tokens that are left. Choose another name.")
        return masks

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
            roles: By name: a mask, a position for each episode, or one position.
        """
        return self._with(_roles=self._masks(roles))

    # What analyses ask of any episodes. Those of our tasks know better answers.

    def about(self) -> pd.DataFrame:
        """A row for each episode, with its `target`: for classes, the sign of the right answer."""
        targets = self.targets if self.foils is None else self.answers.signs
        return pd.DataFrame({"target": targets.tolist()}).rename_axis("episode")

    def default_values(self) -> Float[Tensor, " batch"]:
        """What a probe reads, unless it is told."""
        if self.foils is not None:
            raise InputError("The targets of these episodes are classes, so pass values.")
        return self.targets

    def with_same_classes(self) -> Self:
        """Where classes stand for the answers at random, a mean over episodes would cancel them."""
        return self

    def _kinds_of_answer(self) -> Tensor:
        if self.foils is not None:
            return self.targets
        known = self.targets[self.targets != 0]
        return known.sign() if known.is_floating_point() else known

    @property
    def is_lopsided(self) -> bool:
        _, counts = self._kinds_of_answer().unique(dim=0, return_counts=True)
        return bool((counts > _LOPSIDED * len(self)).any())

    def balanced(self) -> "Episodes":
        """As a reference to take means or donors from."""
        if self.is_lopsided:
            raise InputError(
                "Most of the reference episodes have the same answer, so their mean or a donor "
                "would hand that answer back to the model. Add episodes with other answers, or use "
                "zero ablation or corrupt episodes."
            )
        return self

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
        if self.removes_bias != corrupt.removes_bias:
            raise InputError(
                "A language model's bias is removed from only one of the clean and the corrupt "
                "episodes. Call `.with_bias()` on those."
            )

    # A language model's bias is removed over a query and its reverse, so both are run.

    removes_bias = False

    def to_run(self) -> "Episodes":
        """All the sequences that scoring these takes."""
        return self

    @property
    def scored(self) -> "Episodes":
        """The inverse of `to_run`."""
        return self

    def scored_outputs(
        self, outputs: Float[Tensor, "batch d_out"]
    ) -> Float[Tensor, "scored d_out"]:
        return outputs
