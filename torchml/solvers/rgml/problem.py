"""The input and the result of both RGML solvers, for batches of b classes in q dimensions."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torchml.solvers.rgml.batches import ClassBatch
from torchml.solvers.solution import Solution


class ObjectiveTerm(NamedTuple):
    """A batch of classes, with their priors πₖ and couplings λₖ, both of shape (b,)."""

    batch: ClassBatch
    priors: Tensor
    couplings: Tensor


class RGMLProblem(NamedTuple):
    """`functional.rgml_objective` + ε·tr(A⁻¹), for samples whose pooled scatter is the identity.

    Attributes:
        terms: All classes, in batches.
        identity: The identity matrix of shape (q, q), with the samples' dtype and device.
        is_tyler: Whether the cost is Tyler's or the Gaussian one.
        barrier: ε, which keeps A above about εI. If some classes or most pairs have no variance in
            a direction, the optimum for ε = 0 is outside the range of float64 or does not exist.
    """

    terms: list[ObjectiveTerm]
    identity: Tensor
    is_tyler: bool
    barrier: float


class ClassScatters(NamedTuple):
    """The matrices Aₖ = cₖ·A + WₖᵀWₖ, in a form that needs no more memory than the samples.

    Attributes:
        classes: The class indices k, of shape (b,).
        shared_weights: cₖ, of shape (b,).
        factors: Wₖ, of shape (b, rank, q).
    """

    classes: Tensor
    shared_weights: Tensor
    factors: Tensor


@dataclass(frozen=True)
class ScatterSolution(Solution):
    """The optimum of an `RGMLProblem`. `components` is G with A⁻¹ = GᵀG, and `value` excludes ε."""

    class_scatters: list[ClassScatters]
