"""Batches for training, episodes for analysis, and the samplers that draw them."""

from ticircuits.tasks.batch import AnyBatch, Batch, PairBatch, separate_tokens, shared_tokens
from ticircuits.tasks.episodes import Episodes, draw_episodes
from ticircuits.tasks.samplers import SAMPLERS, Sampler, check_batch
from ticircuits.tasks.world import SOURCES, World

__all__ = [
    "SAMPLERS",
    "SOURCES",
    "AnyBatch",
    "Batch",
    "Episodes",
    "PairBatch",
    "Sampler",
    "World",
    "check_batch",
    "draw_episodes",
    "separate_tokens",
    "shared_tokens",
]
