"""Our tasks as text, posed to a pretrained language model."""

import ticircuits.model  # noqa: F401 (it checks TransformerLens's version, so it comes first)
from ticircuits.language.learner import LanguageModel, language_model

__all__ = ["LanguageModel", "language_model"]
