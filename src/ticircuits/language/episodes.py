"""Episodes of our tasks, as text."""

from dataclasses import replace
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.tasks import Answers, Episodes, Origin, TaskEpisodes
from ticircuits.tasks.task_episodes import Division


class _BothWays(Episodes):
    """Some episodes, followed by their reversed queries."""

    _asked: "TextEpisodes"
    _reversed: "TextEpisodes"
    _classes: Int[Tensor, "batch 2"]

    @property
    def scored(self) -> Episodes:
        return self._asked

    @property
    def answers(self) -> Answers:
        is_plus = self.targets == self._classes[:, 0]
        signs = is_plus.float() - (self.targets == self._classes[:, 1]).float()
        return Answers(signs, self._classes)

    def find_role(self, name: str) -> Tensor | None:
        first, second = self._asked.find_role(name), self._reversed.find_role(name)
        return None if first is None or second is None else torch.cat([first, second])

    def scored_outputs(self, outputs: Float[Tensor, "batch d_out"]) -> Float[Tensor, "asked d_out"]:
        """The mean of the two orders' outputs is taken from the first answer's logit."""
        bias = self.answers.output(outputs).view(2, -1).mean(dim=0)
        return outputs[: len(bias)].scatter_add(1, self._classes[: len(bias), :1], -bias[:, None])


class TextEpisodes(TaskEpisodes):
    """They hold no number from any model: a bias is measured whenever they are scored."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        vars(self).update(
            tokenizer=origin.layout.tokenizer,
            removes_bias=origin.layout.removes_bias,
            attention_mask=torch.ones_like(self.tokens),
        )

    @staticmethod
    def _encode(origin: Origin) -> tuple[Tensor, Int[Tensor, "batch 2"]]:
        layout, batch = origin.layout, origin.batch
        classes = torch.tensor(layout.skeleton(batch.shown.shape[1]).answer_ids)
        return layout.tokens(batch)[:, 0], classes.expand(len(batch), 2)

    def _divided(self, division: Division) -> Self:
        divided, n_examples = super()._divided(division), self.origin.batch.shown.shape[1]
        more = self._masks({"query_items": self.origin.layout.query_items(n_examples)})
        return divided._with(_roles=divided._roles | more)

    def token_names(self, episode: int = 0) -> list[str]:
        return [self.tokenizer.decode([token]) for token in self.tokens[episode].tolist()]

    def with_bias(self) -> Self:
        """The same episodes, scored by the model's raw outputs."""
        origin = replace(self.origin, layout=replace(self.origin.layout, removes_bias=False))
        return self._with(origin=origin, removes_bias=False)

    def to_run(self) -> Episodes:
        if not self.removes_bias:
            return self
        both, others = _BothWays.__new__(_BothWays), self.reversed()
        assert self._classes is not None
        vars(both).update(vars(self.followed_by(others)), _asked=self, _reversed=others)
        return both._with(_classes=self._classes.repeat(2, 1))
