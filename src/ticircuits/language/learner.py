"""A language model that answers through `evaluate` and `episodes`, as a run does."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedTransformer

from ticircuits.behaviour.evaluation import Predictor
from ticircuits.behaviour.own_model import Learner
from ticircuits.boundary import checked
from ticircuits.config import TaskSettings
from ticircuits.errors import InputError
from ticircuits.language.loading import load_model, moved, with_bos
from ticircuits.language.text import TextLayout
from ticircuits.runtime import Device, choose_device
from ticircuits.tasks import PairBatch, TaskEpisodes
from ticircuits.tasks.prompts import require_fast_tokenizer

TEMPLATE = " {first} {second}: {answer}\n"
ANSWERS = ("yes", "no")
# Common nouns with no order among them. Those that a model splits are left out.
NOUNS = """
    apple bag ball bed bell bird boat book box bread brush cake car chair clock cloud coat cup
    desk door egg fish flag fork glass hat horse key lamp leaf map milk nail pen pipe plate ring
    river road rope salt sand shoe soap stone table train tree wall wheel
""".split()  # noqa: SIM905
IN_ORDER = ("nine", "eight", "seven", "six", "five", "four", "three", "two", "one")
MAX_TOKENS = 2048


class LanguageModel(Learner):
    """What `language_model` returns.

    Attributes:
        model: The `HookedTransformer`.
        name: On the hub, or its folder's.
    """

    usual_contexts = 24
    _contexts_at_once = 1  # whose queries then share its pass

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
        require_fast_tokenizer(model)
        if isinstance(answers, str) or len(answers) != 2:
            raise InputError("answers is two words: for the first item winning, and for it losing.")
        self.model, self.name = model, Path(model.cfg.model_name).name
        n_prefix = len(
            model.tokenizer(prefix, add_special_tokens=False, verbose=False)["input_ids"]
        )
        self._require_room("The prefix", n_prefix)
        bos = model.cfg.default_prepend_bos
        self._text = TextLayout(model.tokenizer, template, (answers[0], answers[1]), prefix, bos)
        self._given = words, ordered
        self.removes_bias = remove_bias

    @cached_property
    def _ordered(self) -> list[str]:
        return _usable(self._text, self._given[1], IN_ORDER)

    @cached_property
    def _words(self) -> list[str]:
        given = self._given[0]
        words = _usable(self._text, given, NOUNS)
        words = words if given else [word for word in words if word not in self._ordered]
        if len(words) < 3:
            raise InputError("Fewer than 3 item words are one token in this template. Give words.")
        return words

    @cached_property
    def layout(self) -> TextLayout:  # type: ignore[override]
        # Made on first use, since a model that cannot read our tasks can still be analysed.
        layout = replace(self._text, words=(*self._ordered, *self._words))
        layout.skeleton(TaskSettings().n_examples)  # which checks the answers
        return layout

    def _require_room(self, what: str, n_tokens: int) -> None:
        if n_tokens > (most := min(self.model.cfg.n_ctx, MAX_TOKENS)):
            raise InputError(f"{what} needs {n_tokens} tokens; the model takes {most}.")

    @cached_property
    def _items(self) -> Float[Tensor, "word 1"]:  # type: ignore[override]
        return torch.arange(len(self.layout.words)).float()[:, None]

    def _n_fixed(self, source: str, settings: TaskSettings) -> int:
        needed = {"words": self._words}
        if source != "context":
            needed["ordered"] = self._ordered
        for argument, words in needed.items():
            if len(words) < settings.n_items:
                raise InputError(
                    f"This task has {settings.n_items} items, and `{argument}` only {len(words)}."
                )
        self._require_room("This task", self.layout.n_tokens(settings.n_examples))
        return len(self._ordered)

    @checked
    def episodes(
        self,
        count: int = 24,
        pairs: str | Sequence[str] = "all",
        *,
        seed: int = 0,
        source: str | None = None,
        **task_changes: Any,
    ) -> TaskEpisodes:
        """Draw prompts, as `Run.episodes` does. Their roles are its roles, and "query_items".

        The two orders of a pair share a context, so the model's bias cancels in their mean margin.

        Args:
            count: How many. They go round the chosen pairs in turn.
            pairs: "all", groups such as "inner", or ordered pairs such as "BD".
            seed: Another seed gives other contexts.
            source: "context", "weights", "agree" or "conflict".
            task_changes: Task settings, such as `n_items=5`.
        """
        drawn = super().episodes(count, pairs, seed=seed, source=source, **task_changes)
        batch = drawn.origin.batch
        return drawn[_first_askings(drawn.pairs)].changed(asked=batch.asked, targets=batch.targets)

    @checked
    def prompt(self, pair: str = "BD", **options: Any) -> str:
        """One prompt, to read.

        Args:
            pair: The query.
            options: Those of `episodes`.
        """
        return self.layout.prompts(self.episodes(1, pair, **options).origin.batch)[0]

    def answerer(self, sample: PairBatch) -> tuple[Predictor, int]:
        raw, size = super().answerer(sample)

        def without_bias(context: PairBatch) -> Float[Tensor, "1 query"]:
            both_orders = torch.cat([context.asked[0], context.asked[0].flip(1)])
            asked, places = both_orders.unique(dim=0, return_inverse=True)
            said = raw(replace(context, asked=asked[None], targets=torch.ones(1, len(asked))))
            one_way, other_way = said[:, places].chunk(2, dim=1)
            return (one_way - other_way) / 2

        return without_bias if self.removes_bias else raw, size


def _first_askings(pairs: list[str]) -> Int[Tensor, " batch"]:
    """For each episode, the first in its round of the pairs that asks the same two items."""
    n_pairs = len(set(pairs))
    keys = [(row // n_pairs, frozenset(pair)) for row, pair in enumerate(pairs)]
    first = {key: row for row, key in reversed(list(enumerate(keys)))}
    return torch.tensor([first[key] for key in keys])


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


@checked
def language_model(
    name: str | Path | nn.Module | LanguageModel,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    prepend_bos: bool | None = None,
    template: str = TEMPLATE,
    answers: Sequence[str] = ANSWERS,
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
        name: On the hub, such as "openai-community/gpt2"; a folder; a model from transformers,
            which is copied and needs `tokenizer`; a `TransformerBridge`, which is copied; a
            `HookedTransformer`; or a `LanguageModel`.
        tokenizer: A transformers tokenizer, or its name or folder. By default, the model's own.
        revision: A branch, tag or commit on the hub, such as "step1000".
        prepend_bos: Whether prompts open with the BOS token. By default they do if the tokenizer
            adds it, and for GPT-2. A model of TransformerLens keeps its own setting, and is
            copied if you ask for the other.
        template: One example's line, with {first}, {second} and then {answer}.
        answers: The words for "the first item wins" and "it loses".
        prefix: Text to put before the examples.
        words: The items that contexts are drawn from. Each must be one token.
        ordered: Items whose order the model knows, from the top, for the sources "agree",
            "conflict" and "weights". By default "nine", "eight", ...
        remove_bias: These models favour one answer. So a pair is asked in both orders after the
            same context, and the mean of the two outputs is taken from each.
        device: CUDA when present, else the CPU. A `HookedTransformer` stays where it is, unless
            this moves it.

    Returns:
        A `LanguageModel`, for `evaluate`, `compare` and `report`, with `.episodes` and `.model`.

    Examples:
        >>> gpt2 = tic.language_model("openai-community/gpt2")  # doctest: +SKIP
        >>> tic.evaluate(gpt2).by_group()  # doctest: +SKIP
    """
    model = name.model if isinstance(name, LanguageModel) else name
    if not isinstance(model, HookedTransformer):
        model = load_model(model, choose_device(device), tokenizer, revision)
    elif tokenizer is not None or revision is not None:
        raise InputError("This model is already converted, so it takes no tokenizer or revision.")
    if prepend_bos is not None:
        model = with_bos(model, prepend_bos)
    if device is not None:
        model = moved(model, choose_device(device))
    learner = LanguageModel(model, template, answers, prefix, words, ordered, remove_bias)
    if (template, list(answers), words, ordered) != (TEMPLATE, list(ANSWERS), None, None):
        learner.layout  # noqa: B018 (the user's own wording should be checked now)
    return learner
