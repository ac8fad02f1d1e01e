"""People's and animals' trials, in the same tables as a model's answers, and beside them."""

from ticircuits.trials.comparison import Comparison, compare
from ticircuits.trials.reading import read_trials
from ticircuits.trials.table import Trials

__all__ = ["Comparison", "Trials", "compare", "read_trials"]
