"""What a model answers: pair tables, effects, and reference models to set beside them."""

import lazy_loader

# On first use, since reading trials needs the effects, and should not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["reference"])
