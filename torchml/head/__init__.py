"""Fit a metric head on frozen features, from class labels or matching pairs."""

from torchml.head.fit import create_cosine_head, fit_head

__all__ = ["create_cosine_head", "fit_head"]
