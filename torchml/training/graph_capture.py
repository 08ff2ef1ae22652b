"""Capture a training step as one CUDA graph, and replay it while it stays valid."""

import random
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.checks import IGNORE_INDEX
from torchml.evaluation.batches import KeywordInputs, collect_tensors, map_tensors, move_tensors
from torchml.nn.losses.base import BatchLoss
from torchml.optim import RiemannianAdamW
from torchml.private_api.torch_internals import OperationTrace, get_version, has_hooks, tree_leaves
from torchml.training.objective import Objective

# Eager steps on one batch shape before it is captured. Each discarded graph doubles the number, so
# that a run that keeps invalidating graphs spends little time on capturing them.
_WARMUP_STEPS = 2
# The first static step allocates state, so the second and the third are the first that can agree.
_MAX_TRACES = 3
_SCALAR_TYPES = bool, int, float, str, type(None)
_GENERATOR_TYPES = random.Random, np.random.Generator, np.random.RandomState, torch.Generator


class GraphedStep:
    """Runs `step(inputs, labels)` eagerly, until it is shown to be safe to replay as a graph.

    A replay repeats kernels and runs no Python. So a step is captured only if two consecutive runs
    dispatch the same operations with the same scalars, never synchronize, and leave the modules'
    attributes and the host's random generators unchanged.

    One batch shape goes through four stages: warm-up, traced steps, capture and replay. Batches of
    other shapes take eager steps. A change to anything that the graph holds restarts the warm-up.

    Attributes:
        graph: The captured step, or None.
    """

    _is_verified: bool  # Whether the last two traces agreed.

    def __init__(
        self, step: Callable[[Any, Any], Tensor], objective: Objective, optimizer: RiemannianAdamW
    ) -> None:
        self._step, self._objective, self._optimizer = step, objective, optimizer
        self._device, self._stream = objective.device, torch.cuda.Stream(objective.device)
        self._was_capturable, loss = optimizer.capturable, objective.loss
        needs_encoding = isinstance(loss, BatchLoss) and loss.num_classes is None
        self._memory: Any = loss.memory if needs_encoding else None
        self._warmup_steps, self._is_disabled = _WARMUP_STEPS, False
        self._settings: Any = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.release_graph()

    def __call__(self, inputs: Any, labels: Any) -> Tensor:
        is_candidate = not self._is_disabled and isinstance(labels, Tensor)
        if not is_candidate or (indices := self._encode_labels(labels)) is None:
            return self._step_eagerly(inputs, labels)
        if self._memory is None:
            return self._dispatch_step(inputs, indices)
        loss: Any = self._objective.loss
        loss.num_classes = self._memory.num_classes = len(self._memory.slot_by_label)
        try:
            return self._dispatch_step(inputs, indices)
        finally:
            loss.num_classes = self._memory.num_classes = None

    def start_epoch(self, ran_user_code: bool) -> None:
        """Check the state before the next replay. After user code, compare one more trace too."""
        self._may_be_stale, self._is_verified = True, self._is_verified and not ran_user_code
        if self._optimizer.capturable:
            self._optimizer.refresh_factors()

    def release_graph(self) -> None:
        """Return to the warm-up, and to the optimizer's original `capturable`."""
        self._warmup_steps *= 2 if self.graph else 1
        self.graph, self._is_verified, self._may_be_stale = None, False, False
        self._key: Any = None
        self._trace: Any = None
        self._step_counts: Counter[Any] = Counter()
        self._optimizer.capturable = self._was_capturable

    def _dispatch_step(self, inputs: Any, labels: Tensor) -> Tensor:
        # A graph holds these host values as constants, and any step or scheduler may change them.
        settings = [(g["betas"], g["eps"], g["weight_decay"]) for g in self._optimizer.param_groups]
        settings += [self._memory and self._memory.slot_count]
        is_stale = self.graph and self._may_be_stale and self._get_state() != self._captured_state
        if is_stale or settings != self._settings:
            self.release_graph()
        self._settings, self._may_be_stale = settings, False
        self._step_counts[key := _describe_batch(inputs, labels)] += 1
        if self._key is None and self._step_counts[key] > self._warmup_steps:
            self._key = key
        if key is None or key != self._key:
            return self._step_eagerly(inputs, labels)
        if self._is_verified and (self.graph or self._capture_step(inputs, labels)):
            return self._replay_step(inputs, labels)
        if not self._is_verified:
            with suppress(RuntimeError, AssertionError):  # Not every operator can be traced.
                return self._trace_step(inputs, labels)
        self._disable_capture()
        return self._step(inputs, labels)

    def _step_eagerly(self, inputs: Any, labels: Any) -> Tensor:
        self._may_be_stale = True  # A module may replace a tensor that the graph reads.
        return self._step(inputs, labels)

    def _disable_capture(self) -> None:
        self._is_disabled = True
        self._optimizer.zero_grad()  # A failed step may have left gradients.
        self.release_graph()

    def _trace_step(self, inputs: Any, labels: Tensor) -> Tensor:
        """Take a step, and compare its operations with those of the previous traced step."""
        self._optimizer.capturable = True
        self._optimizer.refresh_rates()
        inputs, labels = (move_tensors(x, self._device) for x in (inputs, labels))
        state = self._get_state(), _get_random_state()
        with self._use_stream(), torch.compiler.set_stance("force_eager"), _record_trace() as trace:
            value = self._step(inputs, labels)
        is_pure = state == (self._get_state(), _get_random_state())
        is_pure = is_pure and not has_hooks(self._objective, self._optimizer)
        self._is_verified, self._trace = is_pure and trace == self._trace, is_pure and trace
        trace_count = self._step_counts[self._key] - self._warmup_steps
        if not self._is_verified and self.graph:
            self.release_graph()
        elif not self._is_verified and trace_count >= _MAX_TRACES:
            self._disable_capture()
        return value

    def _capture_step(self, inputs: Any, labels: Tensor) -> bool:
        """Set `graph`, without taking the step, and return whether that succeeded."""
        reserved = torch.cuda.memory_reserved(self._device)
        torch.cuda.empty_cache()
        step_bytes = reserved - torch.cuda.memory_reserved(self._device)
        # A graph keeps its activations, so an eager step on another shape needs as much again.
        if torch.cuda.mem_get_info(self._device)[0] < 2 * step_bytes:
            return False
        self._optimizer.refresh_rates()
        batch = [map_tensors(lambda x: x.to(self._device, copy=True), x) for x in (inputs, labels)]
        self._buffers = [*collect_tensors(batch[0]), batch[1]]
        try:
            with self._use_stream(), _capture_graph() as graph:
                self._value = self._step(*batch)
        except Exception:  # If the cause is not the capture, the eager step raises it again.
            # A failed capture leaves the CUDA generator in capture mode until another succeeds.
            with suppress(RuntimeError), self._use_stream(), _capture_graph():
                torch.zeros(1, device=self._device)
            return False
        self.graph, self._captured_state = graph, self._get_state()
        return True

    def _replay_step(self, inputs: Any, labels: Tensor) -> Tensor:
        for buffer, value in zip(self._buffers, [*collect_tensors(inputs), labels], strict=True):
            buffer.copy_(value, non_blocking=True)
        self._optimizer.refresh_rates()
        self.graph.replay()  # type: ignore[union-attr]
        self._optimizer.raise_pending_error(synchronize=False)
        return self._value.clone()

    def _encode_labels(self, labels: Tensor) -> Tensor | None:
        """For a loss without `num_classes`, return the labels' class indices, if they all fit."""
        if (memory := self._memory) is None:
            return labels
        if labels.ndim != 1 or labels.is_floating_point() or not memory.slot_by_label:
            return None
        is_labeled = (values := labels.long().numpy(force=True)) != IGNORE_INDEX
        memory.assign_slots(values[is_labeled])
        indices = np.where(is_labeled, memory.get_slots(values) - 1, IGNORE_INDEX)
        return None if (indices == -1).any() else torch.from_numpy(indices)

    def _get_state(self) -> list[Any]:
        """Describe the attributes of the modules and the optimizer's state, for comparison."""
        values = [x for state in self._optimizer.state.values() for x in state.values()]
        for module in self._objective.modules():
            values += [*vars(module).values(), *module.parameters(False), *module.buffers(False)]
        return [_describe_value(value, self._device) for value in values]

    @contextmanager
    def _use_stream(self) -> Iterator[None]:
        """CUDA cannot capture the default stream."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()


@contextmanager
def _capture_graph() -> Iterator[torch.cuda.CUDAGraph]:
    graph = torch.cuda.CUDAGraph()
    # A loader's pinning thread calls CUDA during the capture.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        yield graph
    finally:
        graph.capture_end()


@contextmanager
def _record_trace() -> Iterator[list[Any]]:
    """Yield a list of the operations. Each synchronization adds an entry that equals no other."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with OperationTrace() as trace:
                yield trace.operations
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    trace.operations += [object() for x in caught if "called a synchronizing" in str(x.message)]


def _describe_batch(inputs: Any, labels: Tensor) -> tuple[Any, ...] | None:
    """Return what a graph fixes about a batch, or None unless it is scalars and dense constants."""
    description: list[Any] = list(inputs) if isinstance(inputs, dict) else []
    for x in tree_leaves((dict(inputs) if isinstance(inputs, KeywordInputs) else inputs, labels)):
        is_constant = isinstance(x, Tensor) and not x.requires_grad and x.layout == torch.strided
        if not (is_constant or isinstance(x, _SCALAR_TYPES)):
            return None
        description.append((x.shape, x.dtype) if is_constant else x)
    return tuple(description)


def _describe_value(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        # A replay neither reads nor writes a tensor on the host, so its writes count as changes.
        version = value.device.type != device.type and get_version(value)
        return id(value), value.requires_grad, value.is_sparse or value.data_ptr(), version
    if isinstance(value, dict | list | deque):
        return [*map(id, value.values() if isinstance(value, dict) else value)]
    if isinstance(value, _GENERATOR_TYPES):
        return object()  # Equal to nothing, since a step may draw from it.
    return isinstance(value, _SCALAR_TYPES) and repr(value)


def _get_random_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), bytes(keys), position, torch.get_rng_state().numpy().tobytes()
