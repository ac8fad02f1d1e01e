"""Train small transformers on transitive inference, and find the circuits that they learn."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, since TransformerLens takes
# seconds to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
