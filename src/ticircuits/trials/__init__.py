"""People's and animals' trials, in the same tables as a model's answers, and beside them."""

import lazy_loader

# Reading trials needs no torch, which `compare` takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
