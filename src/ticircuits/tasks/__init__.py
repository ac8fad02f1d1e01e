"""Batches for training, episodes for analysis, and the samplers that draw them."""

from ticircuits.tasks.answers import Answers, correctness
from ticircuits.tasks.batch import AnyBatch, Batch, PairBatch
from ticircuits.tasks.episodes import Episodes
from ticircuits.tasks.rows import current_rows, describing, describing_batch
from ticircuits.tasks.samplers import SAMPLERS, Sampler, draw_batch
from ticircuits.tasks.task_episodes import Origin, TaskEpisodes, draw_origin
from ticircuits.tasks.tokens import separate_tokens, shared_content, shared_positions
from ticircuits.tasks.world import SOURCES, SamplerWorld, World

__all__ = [
    "SAMPLERS",
    "SOURCES",
    "Answers",
    "AnyBatch",
    "Batch",
    "Episodes",
    "Origin",
    "PairBatch",
    "Sampler",
    "SamplerWorld",
    "TaskEpisodes",
    "World",
    "correctness",
    "current_rows",
    "describing",
    "describing_batch",
    "draw_batch",
    "draw_origin",
    "separate_tokens",
    "shared_content",
    "shared_positions",
]
