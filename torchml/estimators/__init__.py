"""scikit-learn estimators that learn a Mahalanobis metric from a feature matrix."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
