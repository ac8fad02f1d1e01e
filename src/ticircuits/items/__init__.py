"""Item vectors: Gaussian, the user's own, or images through ResNet18."""

from ticircuits.items.prepare import Items, prepare_items, prepare_test_items
from ticircuits.items.stimuli import ItemSource, Stimuli, load_stimuli

__all__ = ["ItemSource", "Items", "Stimuli", "load_stimuli", "prepare_items", "prepare_test_items"]
