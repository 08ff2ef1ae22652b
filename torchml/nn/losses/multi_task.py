"""One loss for each task."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from torchml.checks import IGNORE_INDEX
from torchml.checks.tensors import require_positive_int, require_task_index
from torchml.devices import deferred_checks
from torchml.functional.pairs import normalize_mask
from torchml.manifolds import FramedManifold
from torchml.nn.distributed import all_gather_samples, is_distributed, should_all_gather
from torchml.nn.losses.base import BatchLoss, warn_if_always_zero
from torchml.nn.losses.batch import IndicesTuple
from torchml.nn.manifold_module import ManifoldModule


class MultiTaskLoss(ManifoldModule):
    """The mean of a loss over the tasks that have a labeled sample in the batch.

    Each task has its own copy of the loss's parameters. They are stacked in one parameter of the
    same name, so an optimizer can hold them before the number of tasks is known.

    Args:
        loss: `LMNNLoss` or `RGMLLoss`. The latter's `num_classes` must cover every task's.
        num_tasks: By default, the first batch determines it.
        ignore_index: A label that marks a missing one, as -100 always does.

    Examples:
        >>> embeddings, labels = torch.randn(32, 3, 16), torch.randint(4, (32, 3))
        >>> torchml.nn.MultiTaskLoss(torchml.nn.LMNNLoss())(embeddings, labels).shape
        torch.Size([])
    """

    def __init__(
        self, loss: nn.Module, num_tasks: int | None = None, *, ignore_index: int = -100
    ) -> None:
        super().__init__()
        if not isinstance(loss, nn.Module):
            raise TypeError(f"loss must be a module such as LMNNLoss(), not {loss!r}")
        loss = deepcopy(loss).eval()
        if isinstance(loss, BatchLoss):
            loss.memory = None  # One memory would mix up the tasks' classes.
        if getattr(loss, "sparse", False) or list(loss.children()) or list(loss.buffers()):
            raise ValueError("loss must have no sparse gradients, buffers or submodules")
        self.num_tasks, self.ignore_index = num_tasks, ignore_index
        # The tuple hides its parameters from this module's. In evaluation mode it does not
        # all-gather the batch a second time.
        self._template = (loss,)
        for name, parameter in loss.named_parameters():
            stack = parameter.detach().unsqueeze(0).clone()
            if isinstance(manifold := getattr(parameter, "manifold", None), FramedManifold):
                self._register_manifold_parameter(name, stack, manifold)
            else:
                self.register_parameter(name, nn.Parameter(stack))
        if num_tasks is not None:
            require_positive_int("num_tasks", num_tasks)
            self._resize_parameters(num_tasks)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, stack in self.named_parameters():
            initialized: Any = deepcopy(self._template[0]).to_empty(device=stack.device)
            initialized.reset_parameters()
            stack.copy_(getattr(initialized, name))

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: IndicesTuple | None = None,
        *,
        task: int | Tensor | None = None,
    ) -> Tensor:
        """Compute the scalar loss.

        Args:
            embeddings: Of shape (batch_size, n_tasks, embedding_dim), or with `task` of shape
                (batch_size, embedding_dim).
            labels: Class indices, in the shape of `embeddings` without its last dimension.
            indices_tuple: Must be None.
            task: The task of all samples, or a tensor of shape (batch_size,) with that of each.
        """
        if indices_tuple is not None:
            raise ValueError("MultiTaskLoss takes no miner's output. Pass the tasks as task=")
        if not (isinstance(embeddings, Tensor) and isinstance(labels, Tensor)):
            raise TypeError("embeddings and labels must be tensors")
        if embeddings.ndim != (3 if task is None else 2) or labels.shape != embeddings.shape[:-1]:
            raise ValueError(
                f"embeddings have shape {tuple(embeddings.shape)}, labels {tuple(labels.shape)}. "
                "Use (batch_size, n_tasks, dim) and (batch_size, n_tasks), or task= and no n_tasks"
            )
        # In a narrow integer type, a label could equal `ignore_index` by wrapping around.
        labels = labels if labels.is_floating_point() else labels.long()
        labels = deferred_checks.copy_to_device(labels, embeddings.device)
        labels = labels.masked_fill(labels == self.ignore_index, IGNORE_INDEX)
        if task is not None:
            require_task_index(task, self.num_tasks or 2**31, labels.shape)
            task = torch.as_tensor(task).to(labels.device, torch.int64).expand(len(labels))
        if should_all_gather(self):
            embeddings, labels = all_gather_samples(embeddings), all_gather_samples(labels)
            task = None if task is None else all_gather_samples(task)
        if task is None:
            tasks = list(range(embeddings.shape[1]))
        else:
            tasks, embeddings, labels = _group_by_task(embeddings, labels, task)
        task_count = tasks[-1] + 1 if tasks else 1
        if self.num_tasks is None and self._parameters:
            if is_distributed():
                raise ValueError("with several processes, pass num_tasks to MultiTaskLoss")
            self._resize_parameters(task_count)
        if self.num_tasks is not None and task_count > self.num_tasks:
            raise ValueError(f"task {tasks[-1]} is out of range for num_tasks={self.num_tasks}")
        selection: Any = slice(len(tasks)) if task is None else tasks
        parameters = {name: stack[selection] for name, stack in self.named_parameters()}
        if not labels.numel():
            return sum((x.sum() * 0 for x in parameters.values()), embeddings.float().sum())
        template = self._template[0]
        is_batchable = isinstance(template, BatchLoss) and template._supports_static_step()
        with deferred_checks.defer_checks(embeddings if is_batchable and self.training else None):
            compute = self._compute_batched if is_batchable else self._compute_sequentially
            values = compute(tasks, parameters, embeddings, labels)
            value = values @ normalize_mask((labels != IGNORE_INDEX).any(0), values)
            warn_if_always_zero(self, value)
        return value

    def extra_repr(self) -> str:
        return f"{self._template[0]}, num_tasks={self.num_tasks}"

    def _compute_batched(self, tasks: list[int], parameters: Any, *batch: Tensor) -> Tensor:
        """Return each task's loss, from the static form of the loss mapped over the tasks."""
        if torch.compiler.is_compiling():  # A compiled check is an assertion, which `vmap` rejects.
            values = []
            for index in range(len(tasks)):
                task_parameters = {name: stack[index] for name, stack in parameters.items()}
                inputs = tuple(x[:, index] for x in batch)
                values.append(functional_call(self._template[0], task_parameters, inputs))
            return torch.stack(values)

        def compute_task(parameters: dict[str, Tensor], *inputs: Tensor) -> tuple[Tensor, Any]:
            checks: dict[str, Tensor] = {}

            def record_check(passed: Tensor, message: str) -> None:
                checks[message] = passed & checks.get(message, True)

            with deferred_checks.record_checks(record_check):
                return functional_call(self._template[0], parameters, inputs), checks

        losses, checks = torch.vmap(compute_task, (0, 1, 1))(parameters, *batch)
        raise_error = partial(self._compute_sequentially, tasks, parameters, *batch)
        for message, passed in checks.items():
            if deferred_checks.is_static():
                deferred_checks.require_all(passed, message)
            else:
                deferred_checks.queue_check(passed, raise_error)
        return losses

    def _compute_sequentially(self, tasks: list[int], parameters: Any, *batch: Tensor) -> Tensor:
        """Return each task's loss, for a loss without a static form. An error names the task."""
        unbound, values = {name: stack.unbind() for name, stack in parameters.items()}, []
        for index, inputs in enumerate(zip(*(x.unbind(1) for x in batch), strict=True)):
            is_labeled = inputs[1] != IGNORE_INDEX
            inputs = inputs[0][is_labeled], inputs[1][is_labeled]
            task_parameters = {name: stack[index] for name, stack in unbound.items()}
            if not len(inputs[0]):
                zeros = (x[:0].sum() for x in task_parameters.values())
                values.append(sum(zeros, inputs[0].float().sum()))
                continue
            try:
                values.append(functional_call(self._template[0], task_parameters, inputs))
                deferred_checks.read_tensors()
            except ValueError as error:
                raise ValueError(f"in task {tasks[index]}, {error}") from None
        return torch.stack(values)

    def _resize_parameters(self, count: int) -> None:
        self.num_tasks = count
        with torch.inference_mode(False):
            for stack in self.parameters():
                stack.grad, stack.data = None, stack.data[:1].repeat_interleave(count, 0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self._parameters:
            saved = state_dict.get(prefix + name)
            if self.num_tasks is None and isinstance(saved, Tensor):
                self._resize_parameters(len(saved))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _group_by_task(embeddings: Tensor, labels: Tensor, task: Tensor) -> tuple[Any, Tensor, Tensor]:
    """Return the tasks present, and the samples with one column for each, padded as unlabeled."""
    sorted_tasks, order = task.sort(stable=True)
    tasks, counts = (x.tolist() for x in sorted_tasks.unique_consecutive(return_counts=True))
    if not tasks:
        return tasks, embeddings, labels
    labels = pad_sequence(list(labels[order].split(counts)), padding_value=IGNORE_INDEX)
    return tasks, pad_sequence(list(embeddings[order].split(counts))), labels
