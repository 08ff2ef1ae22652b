"""Error flags that stay on the device, for a step that reads nothing on the host."""

import warnings
from collections import deque
from collections.abc import Iterable
from weakref import WeakSet

import torch
from torch import Tensor

# The maximum number of distinct error messages, one flag each. The package has about ten.
_CAPACITY = 64
# Steps without any gradient before a warning. Fewer would warn while a class memory fills on
# shuffled batches of very many classes.
MAX_ZERO_STEPS = 32


class ErrorFlags:
    """The results of the checks in one capturable optimizer's steps.

    A failed check clears its flag until `raise_pending_error`, and the optimizer skips its update
    while any flag is clear. Each step ends by copying the flags to host memory without waiting.

    Attributes:
        parameter_ids: The `id` of each parameter that the optimizer holds.
    """

    def __init__(self) -> None:
        self.parameter_ids: set[int] = set()
        self._messages: dict[str, int] = {}
        # The last flag is clear after `MAX_ZERO_STEPS` steps without a gradient. It only warns.
        self._flags = torch.ones(_CAPACITY + 1, dtype=torch.bool, device="cpu")
        self._zero_steps = self._flags.new_zeros((), dtype=torch.int64)
        self._host_flags = self._flags.clone()
        self._host_view = self._host_flags.numpy()
        _INSTANCES.add(self)

    def record_check(self, passed: Tensor, message: str) -> None:
        """Clear the flag of `message` unless the one-element boolean `passed` is true."""
        if not passed.is_cpu:  # Labels may stay on the host.
            self._move_flags(passed.device)
        index = self._messages.setdefault(message, min(len(self._messages), _CAPACITY - 1))
        self._flags[index].logical_and_(passed.reshape(()))

    def publish_flags(self, max_gradient: Tensor) -> Tensor:
        """Queue the copy to the host, and return whether every check passed, on the device."""
        self._move_flags(max_gradient.device)
        zero_steps = self._zero_steps.add_(1).mul_(max_gradient == 0)
        torch.lt(zero_steps, MAX_ZERO_STEPS, out=self._flags[-1])
        self._host_flags.copy_(self._flags, non_blocking=self._flags.is_cuda)
        return self._flags[:-1].all()

    def raise_pending_error(self, synchronize: bool) -> None:
        """Raise the first failed check that has reached the host, and reset the flags."""
        if not synchronize and self._host_view.all():
            return
        flags, self._host_view[:] = self._flags.tolist(), True
        self._flags.fill_(True)
        if message := next((text for text, i in self._messages.items() if not flags[i]), None):
            raise ValueError(f"{message}. No parameter has changed since that batch")
        if not flags[-1]:
            self._zero_steps.zero_()
            warn_about_zero_steps("every gradient")

    def _move_flags(self, device: torch.device) -> None:
        if self._flags.device != device:
            self._flags, self._zero_steps = self._flags.to(device), self._zero_steps.to(device)
            if self._flags.is_cuda:  # Only pinned memory receives a copy without synchronizing.
                self._host_flags = self._host_flags.pin_memory()
                self._host_view = self._host_flags.numpy()


_INSTANCES: WeakSet[ErrorFlags] = WeakSet()


def warn_about_zero_steps(subject: str) -> None:
    """Warn that `subject` was 0 in each of the last `MAX_ZERO_STEPS` steps."""
    warnings.warn(
        f"{subject} was 0 for {MAX_ZERO_STEPS} batches, so nothing is being learned. A loss needs "
        "samples that share a label: in one batch, as from ClassBalancedSampler, or in its class "
        "memory, which fills only after loss.train(). MLKRLoss needs targets that vary",
        stacklevel=3,
    )


def assign_parameters(parameters: Iterable[Tensor], owner: ErrorFlags | None) -> None:
    """Send the checks on tensors computed from `parameters` to `owner` alone, or to no flags."""
    parameter_ids = set(map(id, parameters))
    for flags in _INSTANCES:
        flags.parameter_ids -= parameter_ids
    if owner:
        owner.parameter_ids |= parameter_ids


def is_claimed(tensor: Tensor) -> bool:
    """Return whether a capturable optimizer holds `tensor`, which a graph replay may then write."""
    return tensor.requires_grad and any(id(tensor) in flags.parameter_ids for flags in _INSTANCES)


def find_error_flags(tensor: Tensor) -> ErrorFlags | None:
    """Return the flags of the capturable optimizer that the gradient of `tensor` will reach."""
    if not (_INSTANCES and torch.is_grad_enabled() and tensor.requires_grad):
        return None
    owners, nodes, visited = list(_INSTANCES), deque([tensor.grad_fn or tensor]), set()
    while nodes:
        node = nodes.popleft()
        leaf_id = id(getattr(node, "variable", node))
        if flags := next((flags for flags in owners if leaf_id in flags.parameter_ids), None):
            return flags
        for parent, _ in getattr(node, "next_functions", ()):
            if parent is not None and parent not in visited:
                visited.add(parent)
                nodes.append(parent)
    return None
