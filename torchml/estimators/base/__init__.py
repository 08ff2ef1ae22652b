"""The base classes of the estimators."""

from torchml.estimators.base.metric import (
    Device,
    MetricEstimator,
    SampleDependentAttribute,
    WeightedEstimator,
)

FromRows = SampleDependentAttribute  # ALIAS

__all__ = ["Device", "MetricEstimator", "SampleDependentAttribute", "WeightedEstimator"]
