"""The forward pass of a training step, from a loader's batch to the loss."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torchml.evaluation.batches import call_model, move_tensors
from torchml.nn import MLKRLoss, MultiTaskLoss
from torchml.nn.losses.base import BatchLoss
from torchml.nn.losses.batch import is_second_view
from torchml.nn.losses.memory import ClassMemory
from torchml.training.gradient_cache import GradientCache

# The dataset and model that each memory was last trained with. Attributes could not be pickled.
_MEMORY_SOURCES: weakref.WeakKeyDictionary[ClassMemory, Any] = weakref.WeakKeyDictionary()


class Objective(nn.Module):
    """A model and its loss as one module, so that DDP also synchronizes the loss's parameters."""

    def __init__(
        self, model: nn.Module, loss: Any, miner: Any, slice_size: int | None, device: torch.device
    ) -> None:
        super().__init__()
        self.model, self.loss, self.miner, self.device = model, loss, miner, device
        self.gradient_cache = GradientCache(model, slice_size, device) if slice_size else None

    def forward(self, get_batch: Callable[[], tuple[Any, Any]]) -> Tensor:
        """Compute the loss. DDP would move tensor arguments to the device, hence the callable."""
        inputs, labels = get_batch()
        if self.gradient_cache:
            embeddings = self.gradient_cache(inputs)
        else:
            embeddings = call_model(self.model, move_tensors(inputs, self.device))
        if isinstance(self.loss, BatchLoss) and is_second_view(labels, embeddings):
            raise ValueError(
                "a batch's second element must be labels, but it looks like inputs. For pairs or "
                "two views, put both sides into one batch, and give each pair one label"
            )
        # torchml's losses accept labels on the host. Reading them back would synchronize, and MPS
        # lacks the float64 that a loader makes of a continuous target.
        if self.miner is not None or not isinstance(self.loss, BatchLoss | MLKRLoss):
            labels = move_tensors(labels, self.device)
        miner_output = () if self.miner is None else (self.miner(embeddings, labels),)
        return self.loss(embeddings, labels, *miner_output)

    def reset_stale_memories(self, loader: DataLoader[Any], is_resumed: bool) -> None:
        """Empty each class memory that holds the means of another dataset or another model."""
        sources = loader.dataset if hasattr(loader.dataset, "__weakref__") else loader, self.model
        for memory in self.modules():
            if isinstance(memory, ClassMemory):
                previous = zip(_MEMORY_SOURCES.get(memory, ()), sources, strict=False)
                if not is_resumed and any(ref() is not source for ref, source in previous):
                    memory.reset_parameters()
                _MEMORY_SOURCES[memory] = [weakref.ref(source) for source in sources]


class TextLabelEncoder:
    """Maps text labels to class indices in order of arrival, identically in all processes.

    The mapping is stored as `loss.label_numbers`, since the loss's state is indexed by it.
    """

    def __init__(self, loss: nn.Module) -> None:
        self.loss = loss

    def __call__(self, labels: Any) -> Any:
        if labels is None:
            raise ValueError("a batch has no labels. Use (inputs, labels), or a dict with 'labels'")
        if not (isinstance(labels, list | tuple | np.ndarray) and isinstance(labels[0], str)):
            return labels
        indices = vars(self.loss).setdefault("label_numbers", {})
        for label in sorted(set(gather_object([str(x) for x in labels if x not in indices]))):
            indices[label] = len(indices)
        return torch.tensor([indices[str(label)] for label in labels])

    def state_dict(self) -> dict[str, Any]:
        return {"labels": list(getattr(self.loss, "label_numbers", ()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if labels := state_dict["labels"]:
            vars(self.loss)["label_numbers"] = {x: index for index, x in enumerate(labels)}


def find_frozen_modules(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the submodules that the user froze, by `requires_grad_(False)` or by `eval()`.

    `eval()` counts only on a batch norm, or a module without parameters, whose parent is in
    training mode. Other modules may be in evaluation mode only because they were loaded or fitted.
    """
    for child in parent.children():
        trainable = [parameter.requires_grad for parameter in child.parameters()]
        is_eligible = not trainable or hasattr(child, "running_mean")
        is_set_to_eval = is_eligible and parent.training and not child.training
        if is_set_to_eval or (trainable and not any(trainable)):
            yield from filter(_can_train_in_evaluation_mode, child.modules())
        else:
            yield from find_frozen_modules(child)


def _can_train_in_evaluation_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0  # cuDNN has no backward pass in evaluation mode.
    # In evaluation mode, a loss would not all-gather the batches of the processes.
    return not isinstance(module, BatchLoss | MultiTaskLoss)
