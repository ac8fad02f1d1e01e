"""What training asks, read from its batches. Only `experience` waits for the device."""

from collections.abc import Sequence
from itertools import product

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.config import Experience, Pair, Task, TaskSettings
from ticircuits.tasks import AnyBatch, PairBatch, World

_MOST_ITEMS = 26
_OTHER = _MOST_ITEMS  # the number of any item that is not in the hierarchy
_SIDE = _MOST_ITEMS + 1
_NEVER = torch.iinfo(torch.int64).max


def _distance_table(task: Task, device: torch.device) -> Int[Tensor, "item item"]:
    rows = [[abs(task.signed_distance((a, b))) for b in range(_SIDE)] for a in range(_SIDE)]
    return torch.tensor(rows, device=device)


def _fixed_numbers(
    vectors: Float[Tensor, "*batch width"], fixed: Float[Tensor, "item width"]
) -> Int[Tensor, "*batch"]:
    """Which of the fixed items each vector is, exactly."""
    gap, nearest = torch.cdist(vectors.flatten(0, -2), fixed, p=1).min(dim=1)
    return torch.where(gap == 0, nearest, _OTHER).reshape(vectors.shape[:-1])


def _keep_first(first: Tensor, slots: Int[Tensor, "context n"], steps: Tensor) -> None:
    first.scatter_reduce_(0, slots.flatten(), steps[:, None].expand_as(slots).flatten(), "amin")


class Tally:
    """The first step that asked each pair of fixed items, each distance and each length."""

    def __init__(self, worlds: Sequence[World], filler: TaskSettings) -> None:
        device = worlds[0].device
        self._task = worlds[0].task
        tasks = {filler.build(), *(world.task for world in worlds)}
        self._tables = {task: _distance_table(task, device) for task in tasks}
        self._filler_table = self._tables[filler.build()]
        self.state = {
            name: torch.full((_SIDE**2,), _NEVER, device=device)
            for name in ("first_pairs", "first_distances", "first_lengths")
        }

    def add(self, batch: AnyBatch, world: World, steps: Int[Tensor, " context"]) -> None:
        self.state["first_lengths"][batch.labels.shape[1]].clamp_(max=steps[0])
        if isinstance(batch, PairBatch):
            numbers = _fixed_numbers(batch.vectors, world.fixed)
            asked = numbers.gather(1, batch.asked.flatten(1)).reshape(batch.asked.shape)
            _keep_first(
                self.state["first_distances"], self._distances(batch, world, numbers), steps
            )
        else:
            asked = _fixed_numbers(batch.queries.unflatten(2, (2, -1)), world.fixed)
        winner, loser = torch.where(batch.targets[..., None] < 0, asked.flip(2), asked).unbind(2)
        _keep_first(self.state["first_pairs"], winner * _SIDE + loser, steps)

    def _distances(
        self, batch: PairBatch, world: World, numbers: Int[Tensor, "context item"]
    ) -> Int[Tensor, "context query"]:
        """Of pairs of new items, or else 0. `World.pose` numbers those after any fixed ones."""
        n_fixed = (numbers != _OTHER).sum(dim=1, keepdim=True)
        new = batch.asked - n_fixed[..., None]
        first, second = torch.where(new < 0, _OTHER, new.clamp(max=_OTHER)).unbind(2)
        own = self._tables[world.task][first, second]
        return torch.where(n_fixed > 0, self._filler_table[first, second], own)

    def experience(self, before: Experience, n_steps: int) -> Experience:
        """After `n_steps`. Batches are drawn ahead, so some have been seen and not used."""
        of_pairs, distances, lengths = (
            {slot: step for slot, step in enumerate(first.tolist()) if step < n_steps}
            for first in self.state.values()
        )
        distances.pop(0, None)
        pairs: dict[Pair, int] = {}
        for winner, loser in product(range(_MOST_ITEMS), repeat=2):
            forward, backward = winner * _SIDE + loser, loser * _SIDE + winner
            # Noisy labels ask a pair both ways round, and then the task says who wins.
            is_noise = backward in of_pairs and self._task.answer((winner, loser)) < 0
            if winner != loser and forward in of_pairs and not is_noise:
                pairs[winner, loser] = min(of_pairs[forward], of_pairs.get(backward, _NEVER))
        return before.after(lengths, pairs, distances)
