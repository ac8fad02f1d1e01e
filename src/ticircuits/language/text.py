"""Text as one more layout: a line for each example, and the start of a line for the query."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.errors import InputError
from ticircuits.tasks import PairBatch
from ticircuits.tasks.prompts import Prompt

_SLOTS = ("first", "second", "answer")
Spans = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Skeleton:
    """Where things stand among the tokens of a prompt. It is the same for any words."""

    line: Int[Tensor, " pos"]  # the example that a token is part of; the query comes last
    is_item: Bool[Tensor, " pos"]
    is_label: Bool[Tensor, " pos"]
    answer_ids: tuple[int, int]


@dataclass(frozen=True, eq=False)
class TextLayout:
    """An item's vector is the number of its word."""

    tokenizer: Any
    template: str
    answers: tuple[str, str]
    prefix: str
    prepends_bos: bool
    words: tuple[str, ...] = ()
    _skeletons: dict[int, Skeleton] = field(default_factory=dict, init=False, repr=False)
    separate_parts = ("pair", "label")

    def __post_init__(self) -> None:
        try:
            slots = [name for _, name, _, _ in Formatter().parse(self.template) if name is not None]
        except ValueError:
            slots = []
        if sorted(slots) != sorted(_SLOTS) or slots[-1] != "answer":
            raise InputError(
                "The template needs {first} and {second}, and then {answer}, once each; got "
                f"{self.template!r}."
            )

    def _line(self, first: str, second: str, answer: str | None) -> tuple[str, Spans]:
        """Without an answer it stops where the model is to go on."""
        text, spans, values = "", Spans(), {"first": first, "second": second, "answer": answer}
        for literal, name, _, _ in Formatter().parse(self.template):
            text += literal
            if name is not None:
                if (value := values[name]) is None:
                    return text.rstrip(" "), spans  # a word's token includes the space before it
                spans[name] = len(text), len(text) + len(value)
                text += value
        return text, spans

    def _slot_tokens(
        self, lines: list[tuple[str, Spans]]
    ) -> tuple[list[int], list[dict[str, list[int]]]]:
        """The tokens, and for each line those that overlap each slot."""
        text = self.prefix + "".join(line for line, _ in lines)
        prompt = Prompt.tokenise(text, self.tokenizer, self.prepends_bos)
        start, found = len(self.prefix), []
        for line, spans in lines:
            slots = {}
            for name, (low, high) in spans.items():
                places = prompt.overlapping(start + low, start + high)
                is_whole = prompt.text_of(places).strip() == line[low:high]
                slots[name] = places if is_whole else []
            found.append(slots)
            start += len(line)
        return prompt.ids, found

    def is_one_token(self, word: str) -> bool:
        """In every slot, on a first line and on a later one."""
        lines = [self._line(word, word, self.answers[0])] * 2 + [self._line(word, word, None)]
        tokens, slots = self._slot_tokens(lines)
        places = [line[name] for line in slots for name in _SLOTS[:2]]
        # A word that the tokenizer does not know is one token too, but reads back as another.
        texts = (self.tokenizer.decode(tokens[at[0]]) if len(at) == 1 else "" for at in places)
        return all(text.strip().casefold() == word.casefold() for text in texts)

    def skeleton(self, n_examples: int) -> Skeleton:
        if n_examples not in self._skeletons:
            self._skeletons[n_examples] = self._skeleton(n_examples)
        return self._skeletons[n_examples]

    def _skeleton(self, n_examples: int) -> Skeleton:
        word, ids = self.words[0], []
        for answer in self.answers:
            lines = [self._line(word, word, answer)] * n_examples + [self._line(word, word, None)]
            tokens, slots = self._slot_tokens(lines)
            whole, ending = self._slot_tokens([*lines[:-1], lines[0]])
            # The answer must be the very next token after the query.
            if ending[-1]["answer"] != [len(tokens)] or whole[: len(tokens)] != tokens:
                raise InputError(
                    f"The answer {answer!r} is not one token of its own after this template's "
                    "query. Choose a shorter word, or put a space before {answer}."
                )
            ids.append(whole[len(tokens)])
        if ids[0] == ids[1]:
            raise InputError(f"The answers {self.answers} are the same token.")
        line = torch.full((len(tokens),), -1)
        is_item, is_label = torch.zeros(2, len(tokens), dtype=torch.bool)
        for number, places in enumerate(slots):
            line[min(places["first"] + places["second"]) :] = number
            is_item[places["first"] + places["second"]] = True
            is_label[places.get("answer", [])] = True
        return Skeleton(line, is_item, is_label, (ids[0], ids[1]))

    def n_tokens(self, n_examples: int) -> int:
        return len(self.skeleton(n_examples).line)

    def _words(
        self, batch: PairBatch, pairs: Int[Tensor, "context pair 2"]
    ) -> list[list[list[str]]]:
        numbers = batch.vectors[..., 0].long().gather(1, pairs.flatten(1)).view_as(pairs)
        return [[[self.words[n] for n in pair] for pair in row] for row in numbers.tolist()]

    def prompts(self, batch: PairBatch) -> list[str]:
        """One for each context and query."""
        prompts = []
        rows = zip(
            self._words(batch, batch.shown),
            batch.labels,
            self._words(batch, batch.asked),
            strict=True,
        )
        for shown, labels, asked in rows:
            answers = (self.answers[0 if label > 0 else 1] for label in labels.tolist())
            lines = (
                self._line(a, b, answer)[0] for (a, b), answer in zip(shown, answers, strict=True)
            )
            context = self.prefix + "".join(lines)
            prompts += [context + self._line(a, b, None)[0] for a, b in asked]
        return prompts

    def encode(self, batch: PairBatch) -> tuple[Int[Tensor, "batch pos"], Int[Tensor, "batch 2"]]:
        prompts, skeleton = self.prompts(batch), self.skeleton(batch.shown.shape[1])
        rows = [Prompt.tokenise(text, self.tokenizer, self.prepends_bos).ids for text in prompts]
        for prompt, row in zip(prompts, rows, strict=True):
            if len(row) != len(skeleton.line):
                raise InputError(f"The words of this prompt do not tokenise evenly: {prompt!r}.")
        return torch.tensor(rows), torch.tensor([skeleton.answer_ids] * len(rows))

    def mask(
        self, chosen: Bool[Tensor, "batch example"], parts: Sequence[str] = ("pair", "label")
    ) -> Bool[Tensor, "batch pos"]:
        """The words of those parts of the chosen examples."""
        skeleton = self.skeleton(chosen.shape[1])
        kinds = {"pair": skeleton.is_item, "label": skeleton.is_label}
        wanted = torch.stack([kinds[part] for part in parts]).any(dim=0)
        in_context = skeleton.line < chosen.shape[1]
        return chosen[:, skeleton.line.clamp(0, chosen.shape[1] - 1)] & wanted & in_context

    def query_items(self, n_examples: int) -> Bool[Tensor, " pos"]:
        skeleton = self.skeleton(n_examples)
        words = skeleton.is_item & (skeleton.line == n_examples)
        words[-1] = False  # the last token is the role "query"
        return words

    def token_names(self, examples: list[tuple[str, str]], query: str) -> list[str]:
        raise NotImplementedError  # episodes ask the tokenizer instead
