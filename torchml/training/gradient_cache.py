"""Embed a batch that is larger than memory, by gradient caching (Gao et al., 2021).

Each micro-batch's activations are dropped, and recomputed from the same random state once the loss
has produced the gradient of its embeddings.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchml.evaluation.batches import call_model, collect_tensors, map_tensors, move_tensors
from torchml.nn import MetricHead


class GradientCache:
    """Calls `model` on micro-batches of `chunk_size` samples, moving one at a time to `device`."""

    def __init__(self, model: nn.Module, chunk_size: int, device: torch.device) -> None:
        self.model, self.chunk_size, self.device = model, chunk_size, device
        self._batch_norms = [m for m in model.modules() if hasattr(m, "running_mean")]
        self._ends_in_head: bool | None = None

    def __call__(self, inputs: Any) -> Tensor:
        if len(counts := {len(x) if x.ndim else 0 for x in collect_tensors(inputs)}) != 1:
            raise ValueError("slice_size needs input tensors with the same first dimension")
        bounds = [*range(0, count := counts.pop(), self.chunk_size), count]
        ends_in_singleton = count > self.chunk_size > 2 and count % self.chunk_size == 1
        if ends_in_singleton and any(norm.training for norm in self._batch_norms):
            bounds[-2] -= 1  # A batch norm cannot train on one sample.
        chunks = [map_tensors(itemgetter(slice(*ends)), inputs) for ends in pairwise(bounds)]
        # A head updates its center from the whole batch, so it must see all micro-batches at once.
        heads = [m for m in self.model.modules() if isinstance(m, MetricHead) and m.training]
        if heads and self._ends_in_head is None:
            (output,), calls = self._dry_run(chunks[:1], heads)
            _, arguments, head_output = calls[0] if len(calls) == 1 else (None, (), None)
            self._ends_in_head = len(heads) == len(arguments) == 1 and head_output is output
        if heads and self._ends_in_head:
            return heads[0](self._embed_checkpointed(chunks, heads, "forward", lambda x: x))
        calls = self._dry_run(chunks, heads)[1] if heads else []
        for head in heads:
            if features := [arguments[0] for module, arguments, _ in calls if module is head]:
                head.observe(torch.cat(features))
        return self._embed_checkpointed(chunks, heads, "training", False)

    def _embed_micro_batch(self, chunk: Any) -> Tensor:
        return call_model(self.model, move_tensors(chunk, self.device))

    def _embed_checkpointed(self, chunks: list[Any], *override: Any) -> Tensor:
        """Embed each chunk under `_override_attribute(*override)`, also when it is recomputed."""

        def embed(chunk: Any, _: Tensor) -> Tensor:
            with _override_attribute(*override):
                return self._embed_micro_batch(chunk)

        def create_contexts() -> tuple[Any, Any]:
            # On MPS, `checkpoint` restores only the CPU's random state.
            get_state = getattr(torch.get_device_module(self.device), "get_rng_state", None)
            return nullcontext(), self._preserve_state(get_state and get_state(self.device))

        # A tensor among the arguments tells torch which device's autocast to repeat.
        marker = torch.empty(0, device=self.device)
        run = partial(checkpoint, use_reentrant=False, context_fn=create_contexts)
        return torch.cat([run(embed, chunk, marker) for chunk in chunks])

    def _dry_run(self, chunks: list[Any], heads: list[MetricHead]) -> tuple[list[Any], list[Any]]:
        """Return the outputs and each (head, arguments, output) call, without side effects."""
        calls: list[Any] = []
        with torch.no_grad(), self._preserve_state(), ExitStack() as stack:
            stack.enter_context(_override_attribute(heads, "training", False))
            for head in heads:
                stack.enter_context(head.register_forward_hook(lambda *call: calls.append(call)))
            outputs = [self._embed_micro_batch(chunk) for chunk in chunks]
        torch.clear_autocast_cache()  # Its copies of the weights have no gradient.
        return outputs, calls

    @contextmanager
    def _preserve_state(self, random_state: Tensor | None = None) -> Iterator[None]:
        """Keep a repeated pass from changing the running statistics and the random state."""
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type), ExitStack() as stack:
            for buffers in (norm._buffers for norm in self._batch_norms):
                stack.callback(buffers.update, dict(buffers))
                buffers.update({name: x.clone() for name, x in buffers.items() if x is not None})
            if random_state is not None:
                torch.get_device_module(self.device).set_rng_state(random_state, self.device)
            yield


def _override_attribute(heads: list[MetricHead], name: str, value: Any) -> ExitStack:
    """Set the attribute on each head until the returned context exits."""
    stack = ExitStack()
    for head in heads:
        stack.enter_context(patch.object(head, name, value))
    return stack
