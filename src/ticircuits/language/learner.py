"""A language model that answers through `evaluate` and `episodes`, as a run does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import HookedTransformer
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

from ticircuits import circuits
from ticircuits.config import Pair, Task, preset
from ticircuits.errors import InputError, require_choice
from ticircuits.items import Items
from ticircuits.language.loading import load_model
from ticircuits.language.text import TextLayout
from ticircuits.model.precision import agree
from ticircuits.runtime import Device, choose_device, generator
from ticircuits.tasks import SOURCES, Episodes, PairBatch, World, draw_origin

TEMPLATE = " {first} {second}: {answer}\n"
# Common nouns with no order among them. Those that a model splits are left out.
NOUNS = """
    apple bag ball bed bell bird boat book box bread brush cake car chair clock cloud coat cup
    desk door egg fish flag fork glass hat horse key lamp leaf map milk nail pen pipe plate ring
    river road rope salt sand shoe soap stone table train tree wall wheel
""".split()  # noqa: SIM905
IN_ORDER = ("nine", "eight", "seven", "six", "five", "four", "three", "two", "one")
_QUERIES_A_PASS = 48


class LanguageModel:
    """What `language_model` returns.

    Attributes:
        model: The `HookedTransformer`.
        name: On the hub, or its folder's.
    """

    source, usual_contexts = "context", 24

    def __init__(
        self,
        model: HookedTransformer,
        template: str,
        answers: Sequence[str],
        prefix: str,
        words: Sequence[str] | None,
        ordered: Sequence[str] | None,
        remove_bias: bool,
    ) -> None:
        if model.tokenizer is None or not model.tokenizer.is_fast:
            raise InputError(
                "The model needs a fast tokenizer, which tells where each token stands."
            )
        if isinstance(answers, str) or len(answers) != 2:
            raise InputError("answers is two words: for the first item winning, and for it losing.")
        self.model, self.name, self._remove_bias = (
            model,
            Path(model.cfg.model_name).name,
            remove_bias,
        )
        layout = TextLayout(model.tokenizer, template, (answers[0], answers[1]), prefix)
        self._ordered = _usable(layout, ordered, IN_ORDER)
        self._words = [
            word for word in _usable(layout, words, NOUNS) if word not in self._ordered or words
        ]
        if len(self._words) < 3:
            raise InputError("Fewer than 3 item words are one token in this template. Give words.")
        bias_of = self._bias if remove_bias else None
        self.layout = replace(layout, words=(*self._ordered, *self._words), bias_of=bias_of)
        self._config = preset("icl", item_width=2)
        self.layout.skeleton(self._config.n_examples)  # a bad answer word should be found now

    def __repr__(self) -> str:
        return f"LanguageModel({self.name}, {len(self._words)} words)"

    @property
    def task(self) -> Task:
        return self._config.task.build()

    def world(
        self,
        source: str | None = None,
        items: Any = None,
        extrapolate: bool = False,
        **changes: Any,
    ) -> World:
        require_choice("source", source or self.source, SOURCES)
        if items is not None:
            raise InputError(
                "A language model's items are words: language_model(..., words=[...])."
            )
        config = self._config.asking(changes)
        n_items, needs_order = config.task.n_items, source not in (None, "context")
        for argument, have in (
            ("words", self._words),
            *([("ordered", self._ordered)] * needs_order),
        ):
            if len(have) < n_items:
                raise InputError(
                    f"This task has {n_items} items, and `{argument}` only {len(have)}."
                )
        if (n_tokens := self.layout.n_tokens(config.n_examples)) > self.model.cfg.n_ctx:
            raise InputError(
                f"This task needs {n_tokens} tokens; the model takes {self.model.cfg.n_ctx}."
            )
        numbers = torch.arange(len(self.layout.words)).float()[:, None].expand(-1, 2)
        return World(config, Items(numbers, len(self._ordered), (), "", ""), held_out=True)

    def episodes(
        self,
        count: int = 24,
        pairs: str | Sequence[str] = "all",
        *,
        seed: int = 0,
        source: str | None = None,
        **task_changes: Any,
    ) -> Episodes:
        """Draw prompts, as `Run.episodes` does. Their roles are its roles, and "query_items"."""
        world = self.world(source, **task_changes)
        asked = world.task.select(*([pairs] if isinstance(pairs, str) else pairs))
        origin = draw_origin(
            world, count, asked, source or self.source, generator(seed, "episodes")
        )
        origin.batch.vectors[:, -1] = self._spare_words(origin.batch)
        return Episodes.from_origin(replace(origin, layout=self.layout)).to(self.model.W_U.device)

    def _spare_words(self, batch: PairBatch) -> Tensor:
        """For each context a word that it does not use, or where there is none, any."""
        numbers = torch.arange(len(self.layout.words))
        used = (batch.vectors[:, :-1, :1] == numbers).any(dim=1)
        return ((numbers + 1) * ~used).argmax(dim=1)[:, None].float()

    def prompt(self, pair: str = "BD", **options: Any) -> str:
        """One prompt, to read. The options are those of `episodes`."""
        return self.layout.prompts(self.episodes(1, pair, **options).origin.batch)[0]

    def trained(self, task: Task, source: str) -> tuple[str, ...]:
        return ()

    def _whole(
        self, tokens: Int[Tensor, "query pos"], ids: tuple[int, int]
    ) -> Float[Tensor, " query"]:
        yes, no = (torch.full((len(tokens),), each) for each in ids)
        return circuits.per_episode(self.model, Episodes(tokens, yes, foils=no), circuits.output)

    def _sharing(
        self, tokens: Int[Tensor, "query pos"], n_shared: int, ids: tuple[int, int]
    ) -> Tensor:
        """The context is run once, and every query attends to its stored keys and values."""
        model, tokens, depth = self.model, tokens.to(self.model.W_U.device), self.model.cfg.n_layers
        stored = TransformerLensKeyValueCache.init_cache(model.cfg, tokens.device, 1)
        model(tokens[:1, :n_shared], past_kv_cache=stored, stop_at_layer=depth)
        stored.previous_attention_mask = stored.previous_attention_mask.expand(len(tokens), -1)
        for entry in stored.entries:
            entry.past_keys = entry.past_keys.expand(len(tokens), -1, -1, -1)
            entry.past_values = entry.past_values.expand(len(tokens), -1, -1, -1)
            entry.frozen = True
        resid = model(tokens[:, n_shared:], past_kv_cache=stored, stop_at_layer=depth)[:, -1:]
        logits = model.ln_final(resid)[:, 0] @ model.W_U[:, list(ids)] + model.b_U[list(ids)]
        return (logits[:, 0] - logits[:, 1]).cpu()

    @torch.no_grad()
    def _raw(self, sample: PairBatch) -> Callable[[PairBatch], Float[Tensor, "context query"]]:
        """The logit of one answer minus the other's, by the quickest route that gives it."""
        skeleton = self.layout.skeleton(sample.shown.shape[1])
        n_shared, ids = skeleton.n_shared, skeleton.answer_ids
        tokens = self.layout.tokens(sample[:1].asking(slice(2)))[0]
        own = self._whole(tokens, ids)
        try:
            shares = agree(self._sharing(tokens, n_shared, ids), own, 1e-3)
        except Exception:  # the model's own pass ran, so a hook needs whole prompts
            shares = False

        def answer(batch: PairBatch) -> Float[Tensor, "context query"]:
            pieces = [
                piece for rows in self.layout.tokens(batch) for piece in rows.split(_QUERIES_A_PASS)
            ]
            said = [
                self._sharing(p, n_shared, ids) if shares else self._whole(p, ids) for p in pieces
            ]
            return torch.cat(said).view_as(batch.targets)

        return answer

    @torch.no_grad()
    def _bias(self, batch: PairBatch) -> Float[Tensor, " batch"]:
        both = _asking(batch, torch.cat([batch.asked, batch.asked.flip(-1)], dim=1))
        return self._raw(both)(both).mean(dim=1)

    def answerer(self, sample: PairBatch) -> tuple[Callable[[PairBatch], Tensor], int]:
        raw = self._raw(sample)

        def unbiased(batch: PairBatch) -> Float[Tensor, "context query"]:
            pairs: list[Pair] = [(first, second) for first, second in batch.asked[0].tolist()]
            both = list(dict.fromkeys([*pairs, *(pair[::-1] for pair in pairs)]))
            said = raw(_asking(batch, torch.tensor(both).expand(len(batch), -1, -1)))
            return (said[:, : len(pairs)] - said[:, [both.index(pair[::-1]) for pair in pairs]]) / 2

        return unbiased if self._remove_bias else raw, 1


def _asking(batch: PairBatch, asked: Int[Tensor, "context query 2"]) -> PairBatch:
    return replace(batch, asked=asked, targets=torch.zeros(asked.shape[:2]))


def _usable(layout: TextLayout, given: Sequence[str] | None, usual: Sequence[str]) -> list[str]:
    if given is None:
        return [word for word in usual if layout.is_one_token(word)]
    words = [word.strip() for word in (given.split(",") if isinstance(given, str) else given)]
    if len(set(words)) < len(words) or "" in words:
        raise InputError("A word is given twice, or is empty.")
    if split := [word for word in words if not layout.is_one_token(word)]:
        raise InputError(
            f"These words are not one token each in this template: {', '.join(map(repr, split))}. "
            "Prompts must line up token by token, so choose others, or put a space before each "
            "slot."
        )
    return words


def language_model(
    name: str | Path | HookedTransformer | LanguageModel,
    *,
    template: str = TEMPLATE,
    answers: Sequence[str] = ("yes", "no"),
    prefix: str = "",
    words: Sequence[str] | None = None,
    ordered: Sequence[str] | None = None,
    remove_bias: bool = True,
    device: Device = None,
) -> LanguageModel:
    """Pose our tasks as text to a causal language model.

    Its output is the logit of one answer minus that of the other. Only safetensors are loaded, no
    code from the hub is run, and a model too large for the free memory is refused first.

    Args:
        name: On the hub, such as "openai-community/gpt2"; a folder; or a model already loaded.
        template: One example's line, with {first}, {second} and then {answer}.
        answers: The words for "the first item wins" and "it loses".
        prefix: Text to put before the examples.
        words: The items that contexts are drawn from. Each must be one token.
        ordered: Items whose order the model knows, from the top, for the sources "agree",
            "conflict" and "weights". By default "nine", "eight", ...
        remove_bias: These models favour one answer. So a pair is asked in both orders after the
            same context, and the mean of the two outputs is taken from each.
        device: CUDA when present, else the CPU.

    Returns:
        A `LanguageModel`, for `evaluate`, `compare` and `report`, with `.episodes` and `.model`.

    Examples:
        >>> gpt2 = tic.language_model("openai-community/gpt2")  # doctest: +SKIP
        >>> tic.evaluate(gpt2).by_group()  # doctest: +SKIP
    """
    model = name.model if isinstance(name, LanguageModel) else name
    if not isinstance(model, HookedTransformer):
        model = load_model(
            str(Path(model).expanduser() if str(model)[:1] == "~" else model), choose_device(device)
        )
    elif device is not None:
        model = model.to(str(choose_device(device)), print_details=False)
    return LanguageModel(model, template, answers, prefix, words, ordered, remove_bias)
