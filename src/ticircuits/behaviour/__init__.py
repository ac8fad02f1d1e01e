"""What a model answers: pair tables, effects, and reference models to set beside them."""

from ticircuits.behaviour import reference
from ticircuits.behaviour.evaluation import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate", "reference"]
