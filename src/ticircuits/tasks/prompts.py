"""Prompts as people have them: strings of any length, answer words, and roles by substring."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ticircuits.errors import InputError

Word = str | int
Words = Word | Set[Word] | Sequence[Word | Set[Word] | Sequence[Word]]
Place = str | tuple[str, int]
Places = Place | Sequence[Place | None]


@dataclass(frozen=True)
class Prompt:
    """A text as a model reads it. The task's prompts and a user's own are both read so."""

    text: str
    tokenizer: Any
    ids: list[int]
    spans: list[tuple[int, int]]  # the characters of each token; a BOS that we add has none

    @classmethod
    def tokenise(cls, text: str, tokenizer: Any, prepends_bos: bool) -> Self:
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, spans = encoded["input_ids"], encoded["offset_mapping"]
        if not ids:
            raise InputError(f"The prompt {text!r} has no tokens.")
        if prepends_bos and tokenizer.bos_token_id not in (None, ids[0]):
            return cls(text, tokenizer, [tokenizer.bos_token_id, *ids], [(0, 0), *spans])
        return cls(text, tokenizer, ids, spans)

    def overlapping(self, low: int, high: int) -> list[int]:
        """The positions of the tokens that hold any of these characters."""
        return [n for n, (start, end) in enumerate(self.spans) if start < high and end > low]

    def text_of(self, positions: list[int]) -> str:
        if not positions:
            return ""
        return self.text[self.spans[positions[0]][0] : self.spans[positions[-1]][1]]

    def _next_token(self, word: str) -> int | None:
        """The one token that goes on from the prompt's own to spell the word."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        *before, last = encode(self.text + word)
        if before == encode(self.text):
            is_unknown = last == self.tokenizer.unk_token_id and word != self.tokenizer.unk_token
            return None if is_unknown else last
        # "00" can follow " 17", although the two would be read as one token, " 1700".
        alone, decode = encode(word)[-1:], self.tokenizer.decode
        spells_it = alone and decode(self.ids + alone) == decode(self.ids) + word
        return alone[0] if spells_it and not self.text.endswith(" ") else None

    def answer(self, word: str) -> int:
        token = self._next_token(word)
        can_be_spaced = word[:1] != " " and self._next_token(f" {word}") is not None
        if token is None:
            hint = "Choose a shorter word."
            if self.text.endswith(" "):
                hint = "Move the prompt's last space to the start of the answer."
            elif can_be_spaced:
                hint = f"With a leading space it is: {' ' + word!r}."
            raise InputError(f"The answer {word!r} is not one token after {self.text!r}. {hint}")
        if can_be_spaced and (self.text[-1] + word[0]).isalpha():
            raise InputError(
                f"The answer {word!r} would run into the last word of {self.text!r}. Give it a "
                f"leading space, {' ' + word!r}, or if you mean that, give its token's id, {token}."
            )
        return token

    def _start_of(self, role: str, part: str, number: int | None) -> int:
        starts = _starts(self.text, part)
        if number is None and len(starts) == 1:
            return starts[0]
        if number is not None and 1 <= abs(number) <= len(starts):
            return starts[number - 1 if number > 0 else number]
        hint = f" Say which: ({part!r}, 1) is the first, and ({part!r}, -1) the last."
        raise InputError(
            f"The role {role!r} is {(part, number) if number is not None else part!r}, and "
            f"{self.text!r} has {part!r} {len(starts)} times.{hint if starts else ''}"
        )

    def role(self, role: str, place: Place | None) -> list[bool]:
        if place is None:
            return [False] * len(self.ids)
        part, number = (place, None) if isinstance(place, str) else place
        part = part.strip(" ")  # a word's token includes the space before it
        low = self._start_of(role, part, number)
        positions = self.overlapping(low, low + len(part))
        covered = self.text_of(positions)
        if covered.strip(" ") != part:
            raise InputError(
                f"The role {role!r} is {part!r}, which is not whole tokens of {self.text!r}. "
                f"The tokens there are {covered!r}."
            )
        return [n in positions for n in range(len(self.ids))]


def _starts(text: str, part: str) -> list[int]:
    """Where "Ann" stands as a word, the one in "Anna" does not count."""
    if not part:
        return []
    before = r"\b" if part[0].isalnum() else ""
    after = r"\b" if part[-1].isalnum() else ""
    as_word = re.finditer(f"(?={before}{re.escape(part)}{after})", text)
    anywhere = re.finditer(f"(?={re.escape(part)})", text)
    return [match.start() for match in list(as_word) or anywhere]


def _for_each(name: str, given: Any, is_for_all: bool, count: int) -> list:
    if is_for_all:
        return [given] * count
    if len(given) != count:
        raise InputError(f"{name} lists {len(given)} entries, and there are {count} prompts.")
    return list(given)


def _answers(name: str, given: Words, prompts: list[Prompt], d_vocab: int) -> list[list[int]]:
    entries = _for_each(name, given, isinstance(given, str | int | Set), len(prompts))
    rows = []
    for prompt, entry in zip(prompts, entries, strict=True):
        words = [entry] if isinstance(entry, str | int) else entry
        ids = sorted({prompt.answer(word) if isinstance(word, str) else word for word in words})
        if not ids or ids[0] < 0 or ids[-1] >= d_vocab:
            raise InputError(
                f"{name} gives {entry!r} for {prompt.text!r}. It needs at least one word, or "
                f"token ids from 0 to {d_vocab - 1}."
            )
        rows.append(ids)
    return rows


def _role_masks(role: str, given: Places, prompts: list[Prompt]) -> list[list[bool]]:
    if role in ("query", "other"):
        raise InputError(f"The role {role!r} is always added. Give yours another name.")
    is_numbered = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], int)
    is_for_all = is_numbered or isinstance(given, str)
    places = _for_each(f"The role {role!r}", given, is_for_all, len(prompts))
    return [prompt.role(role, place) for prompt, place in zip(prompts, places, strict=True)]


def _padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)


def _classes(
    prompts: list[Prompt], targets: Words, foils: Words, d_vocab: int
) -> tuple[Int[Tensor, "batch *k"], ...]:
    right = _answers("targets", targets, prompts, d_vocab)
    wrong = _answers("foils", foils, prompts, d_vocab)
    for prompt, its_right, its_wrong in zip(prompts, right, wrong, strict=True):
        if both := sorted(set(its_right) & set(its_wrong)):
            word = prompt.tokenizer.decode(both[:1])
            raise InputError(f"{word!r} is both a target and a foil for {prompt.text!r}.")
    return _padded(right + wrong, -1).squeeze(dim=1).chunk(2)


def require_fast_tokenizer(model: Any) -> None:
    if not getattr(getattr(model, "tokenizer", None), "is_fast", False):
        raise InputError(
            "model should come from tic.language_model, or be a HookedTransformer with a fast "
            "tokenizer, which tells where each token stands."
        )


def from_text(
    model: Any,
    prompts: Sequence[str],
    targets: Words,
    foils: Words,
    roles: Mapping[str, Places] | None = None,
) -> dict[str, Any]:
    """The arguments of `Episodes`, for `Episodes.from_text`, which documents these."""
    require_fast_tokenizer(model)
    tokenizer = model.tokenizer
    texts = [prompts] if isinstance(prompts, str) else prompts
    if not texts:
        raise InputError("There are no prompts.")
    each = [Prompt.tokenise(text, tokenizer, model.cfg.default_prepend_bos) for text in texts]
    rows = [prompt.ids for prompt in each]
    masks = {
        role: _padded(_role_masks(role, given, each), filler=False)
        for role, given in (roles or {}).items()
    }
    padding = tokenizer.pad_token_id if tokenizer.pad_token_id in range(model.cfg.d_vocab) else 0
    right, wrong = _classes(each, targets, foils, model.cfg.d_vocab_out)
    return {
        "tokens": _padded(rows, padding),
        "targets": right,
        "foils": wrong,
        "roles": masks,
        "attention_mask": _padded([[1] * len(row) for row in rows], 0),
    }
