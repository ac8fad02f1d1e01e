"""The training loop, run folders, and running many at once."""

from ticircuits.training.api import load, train
from ticircuits.training.slurm import Slurm

__all__ = ["Slurm", "load", "train"]
