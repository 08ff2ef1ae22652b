"""The objectives as pure functions. The modules in `torchml.nn` validate their input."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
