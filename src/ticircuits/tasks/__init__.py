"""Batches for training, episodes for analysis, and the samplers that draw them."""

from ticircuits.tasks.answers import Answers, correctness
from ticircuits.tasks.batch import AnyBatch, Batch, PairBatch
from ticircuits.tasks.episodes import Episodes, draw_episodes
from ticircuits.tasks.numbering import current_numbers, numbering
from ticircuits.tasks.samplers import SAMPLERS, Sampler, check_batch, draw_batch
from ticircuits.tasks.tokens import separate_tokens, shared_content, shared_positions
from ticircuits.tasks.world import SOURCES, World

__all__ = [
    "SAMPLERS",
    "SOURCES",
    "Answers",
    "AnyBatch",
    "Batch",
    "Episodes",
    "PairBatch",
    "Sampler",
    "World",
    "check_batch",
    "correctness",
    "current_numbers",
    "draw_batch",
    "draw_episodes",
    "numbering",
    "separate_tokens",
    "shared_content",
    "shared_positions",
]
