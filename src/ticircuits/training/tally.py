"""What training asks, read from its batches. Only `experience` waits for the device."""

from itertools import permutations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.config import Config, Experience, Pair
from ticircuits.tasks import AnyBatch, PairBatch, World

_MOST_ITEMS = 26
_OTHER = _MOST_ITEMS  # the number of any item that is not in the hierarchy
_SIDE = _MOST_ITEMS + 1
_NEVER = torch.iinfo(torch.int64).max


def _fixed_numbers(
    vectors: Float[Tensor, "*batch width"], fixed: Float[Tensor, "item width"]
) -> Int[Tensor, "*batch"]:
    """Which of the fixed items each vector is, exactly."""
    gap, nearest = torch.cdist(vectors.flatten(0, -2), fixed, p=1).min(dim=1)
    return torch.where(gap == 0, nearest, _OTHER).reshape(vectors.shape[:-1])


class Tally:
    """The first step that asked each pair of fixed items, and each length."""

    def __init__(self, config: Config, is_our_sampler: bool, device: torch.device) -> None:
        self._config, self._is_our_sampler = config, is_our_sampler
        self._has_pool = config.stimuli.n_hierarchies is not None  # whose items then come first
        self._first_pairs = torch.full((_SIDE**2,), _NEVER, device=device)
        self._first_lengths = self._first_pairs.clone()
        self.state = {"first_pairs": self._first_pairs, "first_lengths": self._first_lengths}

    def add(self, batch: AnyBatch, world: World, steps: Int[Tensor, " context"]) -> None:
        self._first_lengths[batch.labels.shape[1]].clamp_(max=steps[0])
        if isinstance(batch, PairBatch) and self._is_our_sampler and self._has_pool:
            asked = torch.where(batch.asked < world.task.n_items, batch.asked, _OTHER)
        elif isinstance(batch, PairBatch):
            numbers = _fixed_numbers(batch.vectors, world.fixed)
            asked = numbers.gather(1, batch.asked.flatten(1)).reshape(batch.asked.shape)
        else:
            asked = _fixed_numbers(batch.queries.unflatten(2, (2, -1)), world.fixed)
        winner, loser = torch.where(batch.targets[..., None] < 0, asked.flip(2), asked).unbind(2)
        slots, when = winner * _SIDE + loser, steps[:, None].expand_as(winner)
        self._first_pairs.scatter_reduce_(0, slots.flatten(), when.flatten(), "amin")

    def experience(self, before: Experience, n_steps: int) -> Experience:
        """After `n_steps`. Batches are drawn ahead, so some have been seen and not used."""
        of_pairs, lengths = (
            {slot: step for slot, step in enumerate(first.tolist()) if step < n_steps}
            for first in self.state.values()
        )
        task, pairs = self._config.task.build(), dict[Pair, int]()
        for winner, loser in permutations(range(_MOST_ITEMS), 2):
            forward, backward = winner * _SIDE + loser, loser * _SIDE + winner
            # Noisy labels ask a pair both ways round, and then the task says who wins.
            is_noise = backward in of_pairs and task.answer((winner, loser)) < 0
            if forward in of_pairs and not is_noise:
                pairs[winner, loser] = min(of_pairs[forward], of_pairs.get(backward, _NEVER))
        # Steps go round the sizes in turn. What a user's sampler asks of new items cannot be seen.
        sizes = self._config.training_tasks[:n_steps] if self._is_our_sampler else ()
        distances: dict[int, int] = {}
        for step, size in enumerate(sizes):
            distances = dict.fromkeys(self._config.trained_distances(size), step) | distances
        return before.after(lengths, pairs, distances)
