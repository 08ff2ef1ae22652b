"""Metric layers and their losses."""

import lazy_loader

from torchml.storage.pickles import answer_to

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
answer_to(__name__, "head", "low_rank", "mahalanobis", "multi_task_mahalanobis", "shared_subspace")
answer_to(__name__, "lmnn_loss", "multi_task_loss", "rgml_loss")
