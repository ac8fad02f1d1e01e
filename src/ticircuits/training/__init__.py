"""The training loop and run folders."""

from ticircuits.training.api import load, train

__all__ = ["load", "train"]
