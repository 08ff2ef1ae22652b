"""Complete runs on images, a table or pairs: read, split, fit, score and save."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
