"""A run in memory: its record, the worlds that it is asked about, and saving it."""

from ticircuits.run.record import Run, named_numbers, with_experience

__all__ = ["Run", "named_numbers", "with_experience"]
