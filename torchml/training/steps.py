"""The optimization steps of an epoch."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchml.evaluation.batches import collect_tensors, split_batch
from torchml.optim import RiemannianAdamW
from torchml.optim.adamw import can_capture
from torchml.private_api.torch_internals import is_compiled
from torchml.training.graph_capture import GraphedStep
from torchml.training.objective import Objective, TextLabelEncoder, find_frozen_modules

_GRAPH_DEVICE_TYPE = "cuda"


class StepRunner:
    """An objective, its optimizer and its scheduler, prepared for the accelerator."""

    def __init__(
        self, objective: Objective, optimizer: Optimizer, scheduler: Any, accelerator: Accelerator
    ) -> None:
        self.objective, self.optimizer, self.scheduler = objective, optimizer, scheduler
        self.accelerator, self.label_encoder = accelerator, TextLabelEncoder(objective.loss)
        objective.training = False  # The mode of the whole model freezes nothing.
        self.frozen_modules = list(find_frozen_modules(objective))
        objective.zero_grad()  # A stale gradient would move even a frozen parameter.
        self.prepared_objective, self.prepared_optimizer = accelerator.prepare(objective, optimizer)
        self.graphed_step = self._create_graphed_step()

    def get_stateful_objects(self) -> dict[str, Any]:
        """Return what a checkpoint saves, under the checkpoint's keys."""
        objects = {"objective": self.objective, "optimizer": self.optimizer}
        objects |= {"scheduler": self.scheduler, "label_encoder": self.label_encoder}
        return objects | ({"scaler": self.accelerator.scaler} if self.accelerator.scaler else {})

    def run_epoch(
        self, batches: Any, epoch_index: int, on_step: Callable[[], Any], ran_user_code: bool
    ) -> float:
        """Take a step on each batch, and return the mean loss."""
        self.prepared_objective.train()
        for module in self.frozen_modules:
            module.training = False
        if self.graphed_step:
            self.graphed_step.start_epoch(ran_user_code)
        values, lrs, statistics = [], [], _RunningStatistics(self.objective)
        try:
            for batch in batches:
                inputs, labels = split_batch(batch, self.objective.model)
                if self.accelerator.trackers:
                    lrs.append(self.optimizer.param_groups[0]["lr"] * 1)  # Copies a tensor.
                values.append(
                    (self.graphed_step or self._take_step)(inputs, self.label_encoder(labels))
                )
                self._finish_step(values[-1], inputs, statistics)
                on_step()
            if isinstance(self.optimizer, RiemannianAdamW):
                self.optimizer.raise_pending_error()
        except ValueError:
            statistics.restore(only_non_finite=True)
            raise
        self.prepared_objective.eval()
        # Reading the losses only now avoids a synchronization at each step.
        losses = self.accelerator.gather(torch.stack(values)).view(-1, len(values)).cpu()
        for index, (loss, lr) in enumerate(zip(losses.mean(0).tolist(), lrs, strict=False)):
            step = epoch_index * len(lrs) + index + 1
            self.accelerator.log({"loss": loss, "lr": float(lr)}, step=step)
        if not len(finite := losses[losses.isfinite()]):  # The others overflowed and were skipped.
            raise ValueError("the loss was NaN at every step of an epoch. Check the inputs for NaN")
        return finite.mean().item()

    def close(self) -> None:
        """Free the CUDA graph."""
        if self.graphed_step:
            self.graphed_step.release_graph()

    def _create_graphed_step(self) -> GraphedStep | None:
        accelerator, objective, optimizer = self.accelerator, self.objective, self.optimizer
        if accelerator.device.type != _GRAPH_DEVICE_TYPE or type(optimizer) is not RiemannianAdamW:
            return None
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        # Each of these adds host-side control flow to a step, which a graph cannot replay.
        is_dynamic = objective.miner is not None or objective.gradient_cache or accelerator.scaler
        if (
            is_dynamic
            or accelerator.num_processes * accelerator.gradient_accumulation_steps > 1
            or any(getattr(module, "sparse", False) for module in objective.modules())
            or not can_capture([p for p in parameters if p.requires_grad and not is_lazy(p)])
            # A compiled loss replaces its memory's tensors, which a trace of eager code misses.
            or (isinstance(objective.loss, nn.Module) and is_compiled(objective.loss))
        ):
            return None
        return GraphedStep(self._take_step, objective, optimizer)

    def _take_step(self, inputs: Any, labels: Any) -> Tensor:
        defer_checks = getattr(self.optimizer, "late_checks", nullcontext)
        with self.accelerator.accumulate(self.prepared_objective), defer_checks():
            value = self.prepared_objective(lambda: (inputs, labels))
            self.accelerator.backward(value)
            self.prepared_optimizer.step()
            self.prepared_optimizer.zero_grad()
        return value.detach()

    def _finish_step(self, value: Tensor, inputs: Any, statistics: "_RunningStatistics") -> None:
        if not self.accelerator.sync_gradients:
            return
        if not self.prepared_optimizer.step_was_skipped:
            self.scheduler.step()
            if self.accelerator.scaler:
                statistics.save()
            return
        statistics.restore(only_non_finite=False)
        # `GradScaler` cannot distinguish NaN inputs from an overflow.
        if not value.isfinite() and not all(x.isfinite().all() for x in collect_tensors(inputs)):
            raise ValueError("the inputs contain NaN or infinite values. Remove or impute them")


class _RunningStatistics:
    """A snapshot of the batch norms' statistics, which absorb an overflow before any check runs."""

    def __init__(self, module: nn.Module) -> None:
        norms: Any = (m for m in module.modules() if hasattr(m, "running_var"))
        self.norms = [norm for norm in norms if norm.running_var is not None]
        self.save()

    def save(self) -> None:
        buffers = (x for norm in self.norms for x in (norm.running_mean, norm.running_var))
        self.buffers = [buffer for buffer in buffers if not is_lazy(buffer)]
        if self.buffers:
            self.snapshot = torch.cat([buffer.flatten() for buffer in self.buffers])

    def restore(self, only_non_finite: bool) -> None:
        chunks = self.snapshot.split([b.numel() for b in self.buffers]) if self.buffers else ()
        for buffer, chunk in zip(self.buffers, chunks, strict=True):
            buffer.copy_(buffer.where(buffer.isfinite() & only_non_finite, chunk.view_as(buffer)))
        for norm in self.norms:  # A lazy one may have been initialized since the snapshot.
            if not is_lazy(norm.running_var):
                norm.running_mean.nan_to_num_(0, 0, 0)
                norm.running_var.nan_to_num_(1, 1, 1)
