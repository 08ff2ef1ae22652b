"""The robust loss, with a matrix for each class."""

from math import prod
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from torchml.checks.memory import require_memory
from torchml.checks.tensors import require_last_dim, require_positive_int
from torchml.devices.deferred_checks import copy_to_device
from torchml.functional import Likelihood, contrastive_rgml_loss, rgml_loss
from torchml.linalg import cholesky, require_positive
from torchml.linalg.custom_backward import OutputWithBackward, custom_backward
from torchml.manifolds import SPD, FramedManifold, ManifoldParameter, PositiveDiagonal
from torchml.nn.distributed import is_distributed
from torchml.nn.losses.base import BatchLoss
from torchml.nn.losses.batch import LossInputs
from torchml.nn.losses.supervision import PairedBatch
from torchml.nn.manifold_module import ManifoldModule, require_on_manifold

Structure = Literal["full", "diagonal"]

# Options of `contrastive_rgml_loss` when the references are class means. A smaller `offset` would
# concentrate the gradient on samples that are already at their class mean.
_MEMORY_OPTIONS = {"margin": 2.5, "offset": 0.4}
# From this size, a CPU spends longer on the zeros of a dense gradient than on the rest of a step.
_MIN_SPARSE_ENTRIES = 2**24
# Factoring this many entries for the classes of a typical batch takes about a millisecond.
_MAX_FULL_ENTRIES = 2**14


class RGMLLoss(BatchLoss, ManifoldModule):
    """Models the differences within each class by an SPD matrix, tied to the model's metric.

    This is robust geometric metric learning (Collas et al., EUSIPCO 2022). The default form is the
    mean over the anchors of 4·log(1 + h/4) + λ·d²(I, Bₖ), where Bₖ is the scatter matrix of the
    anchor's class, and h is a soft hinge on the likelihood ratio of its negatives to its positives
    under Bₖ. `functional.contrastive_rgml_loss` has the details.

    The Bₖ are parameters, so give `loss.parameters()` to the optimizer along with the model's.

    Args:
        num_classes: Labels run from 0 to `num_classes` − 1.
        embedding_size: The dimension of the embeddings.
        likelihood: `"gaussian"`, the heavy-tailed `"tyler"`, or `"student"` between them.
        contrastive: Use `functional.contrastive_rgml_loss`, which is scale-invariant and trains
            backbones best. False gives the published objective, `functional.rgml_loss`.
        coupling: λ, how strongly the class matrices are tied to the model's metric.
        structure: `"full"` or `"diagonal"` class matrices. `"auto"` selects full ones while they
            are cheap, and follows a loaded state.
        sparse: Give the class matrices a sparse gradient, as in `nn.Embedding`. That saves a pass
            over their memory, which matters from about 10,000 classes, but rules out geoopt's dense
            optimizers, gradient clipping and DDP for them. By default only a single process on a
            CPU does so, from 2²⁴ entries. A static step always has dense gradients.
        memory: Keep each class's running mean, for an anchor that has no positive in its batch.
            The published form has no memory.
        device, dtype: Those of the class matrices.

    Attributes:
        class_scatter: The class matrices in the space of the embeddings, a
            `geoopt.ManifoldParameter` of shape (num_classes, p, p) or (num_classes, p).

    Shape:
        Embeddings of shape (batch_size, embedding_size) and labels of shape (batch_size,) give a
        scalar.

    Examples:
        >>> loss = RGMLLoss(num_classes=8, embedding_size=64)
        >>> loss(torch.randn(32, 64), torch.arange(32) // 4).backward()
        >>> loss.class_scatter.grad.shape
        torch.Size([8, 64])
    """

    class_scatter: nn.Parameter
    num_classes: int

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        likelihood: Likelihood = "student",
        *,
        contrastive: bool = True,
        coupling: float = 0.05,
        structure: Structure | Literal["auto"] = "auto",
        sparse: bool | None = None,
        memory: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive_int("num_classes", num_classes)
        require_positive_int("embedding_size", embedding_size)
        if likelihood not in get_args(Likelihood):
            raise ValueError(f"likelihood must be in {get_args(Likelihood)}, not {likelihood!r}")
        if structure not in ("auto", *get_args(Structure)):
            raise ValueError(f"structure must be 'auto', 'full' or 'diagonal', not {structure!r}")
        if not 0 < coupling < float("inf"):
            raise ValueError(f"coupling must be a positive number, not {coupling}")
        self._set_classes(num_classes, memory and contrastive)
        self.embedding_size, self.likelihood, self.coupling = embedding_size, likelihood, coupling
        self.contrastive, self.sparse, self._requested = contrastive, sparse, structure
        if structure == "auto":
            # Assumes that a batch contains at most 64 classes.
            is_cheap = min(num_classes, 64) * embedding_size**2 <= _MAX_FULL_ENTRIES
            structure = "full" if is_cheap else "diagonal"
        shape, manifold = self._get_layout(structure)
        remedy = "structure='diagonal'" if structure == "full" else "LMNNLoss"
        require_memory(16 * prod(shape), f"RGMLLoss with weights of shape {shape}", remedy, device)
        scatter = torch.empty(shape, device=device, dtype=dtype)
        self._register_manifold_parameter("class_scatter", scatter, manifold)
        self.reset_parameters()

    @property
    def structure(self) -> Structure:
        """The structure in use. The shape of `class_scatter` carries it into a saved state."""
        return _get_structure(self.class_scatter)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.structure == "full":
            self.class_scatter.zero_().diagonal(dim1=1, dim2=2).fill_(1)
        else:
            self.class_scatter.fill_(1)

    def _supports_static_step(self) -> bool:
        return self.contrastive and super()._supports_static_step()

    def _validate_inputs(self, inputs: LossInputs) -> None:
        embeddings, labels = inputs.anchors
        require_last_dim(embeddings, self.embedding_size, "embeddings", "embedding_size")
        if labels is None:
            return
        scatter = self.class_scatter.detach()
        if len(scatter) > len(labels):
            labels = copy_to_device(inputs.anchors.get_class_indices(), scatter.device)
            scatter = scatter.index_select(0, labels.clamp(0, len(scatter) - 1))
        (cholesky if self.structure == "full" else require_positive)(scatter)

    def _compute_objective(self, batch: PairedBatch, spread: Tensor | float = 1) -> Tensor:
        anchors, references, pairs, labels, *_ = batch
        if labels is None:  # Samples without a class use the model that all classes share.
            classes = anchors.new_zeros(len(anchors), dtype=torch.int64)
            scatter = anchors.new_ones(1, self.embedding_size) + self._compute_zero_loss(anchors)
        elif not isinstance(labels, Tensor):
            batch_classes, inverse = np.unique(labels, return_inverse=True)
            classes = copy_to_device(inverse, anchors.device)
            scatter = self._gather_scatter(batch_classes)
        elif self.num_classes <= len(labels):
            classes, scatter = labels.clamp_min(0), self.class_scatter
        else:
            classes = torch.arange(len(labels), device=labels.device)
            scatter = self.class_scatter.index_select(0, labels.clamp_min(0))
        objective = contrastive_rgml_loss if self.contrastive else rgml_loss
        options: dict[str, Any] = {"likelihood": self.likelihood, "coupling": self.coupling}
        options |= _MEMORY_OPTIONS if batch.has_class_means else {}
        options |= {"spread": spread} if self.contrastive else {}
        scatter = scatter.to(anchors)
        return objective(anchors, pairs, classes, scatter, references=references, **options)

    def _compute_zero_loss(self, embeddings: Tensor) -> Tensor:
        # DDP expects a gradient for every parameter.
        no_scatter = self._gather_scatter(np.arange(0))
        return super()._compute_zero_loss(embeddings) + no_scatter.sum().to(embeddings)

    def _gather_scatter(self, classes: np.ndarray) -> Tensor:
        table, sparse = self.class_scatter, self.sparse
        if sparse is None:
            is_large = table.is_cpu and table.numel() >= _MIN_SPARSE_ENTRIES
            sparse = is_large and isinstance(table, ManifoldParameter) and not is_distributed()
        indices = copy_to_device(classes, table.device)
        return _gather_sparse(table, indices) if sparse else table.index_select(0, indices)

    def extra_repr(self) -> str:
        names = "likelihood", "contrastive", "coupling", "structure"
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.num_classes}, {self.embedding_size}, {options}"

    def _get_layout(self, structure: Structure) -> tuple[tuple[int, ...], FramedManifold]:
        if structure == "full":
            return (self.num_classes, self.embedding_size, self.embedding_size), SPD()
        return (self.num_classes, self.embedding_size), PositiveDiagonal()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = state_dict.get(name := prefix + "class_scatter")
        if isinstance(saved, Tensor) and (structure := _get_structure(saved)) != self.structure:
            if self._requested != "auto":
                reason = f"the saved class matrices are {structure}, but this loss's are not"
                raise ValueError(f"{reason}. Use structure='auto' to follow the saved state")
            shape, manifold = self._get_layout(structure)
            if saved.shape == shape:
                require_on_manifold(manifold, saved, f"the saved {name!r}")
                self._manifolds["class_scatter"] = manifold
                self.class_scatter.grad = None
                self.class_scatter.data = self.class_scatter.new_empty(shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


@custom_backward
def _gather_sparse(table: Tensor, indices: Tensor) -> OutputWithBackward:
    def backward(grad: Tensor) -> Tensor:
        with torch.sparse.check_sparse_tensor_invariants(False):
            return torch.sparse_coo_tensor(indices.unsqueeze(0), grad, table.shape)

    return table.index_select(0, indices), backward


def _get_structure(scatter: Tensor) -> Structure:
    return "full" if scatter.ndim == 3 else "diagonal"
