"""Our tasks as text, posed to a pretrained language model."""

from ticircuits.language.learner import LanguageModel, language_model

__all__ = ["LanguageModel", "language_model"]
