"""Train a model and a loss together, on the device that Accelerate selects."""

import warnings
from collections.abc import Callable, Iterable, Sized
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list, gather_object, set_seed
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset
from tqdm.auto import tqdm

from torchml.checks.tensors import require_positive_int
from torchml.datasets import ClassBalancedSampler
from torchml.private_api.accelerate_internals import preserve_accelerate_state
from torchml.training.accelerators import create_accelerator
from torchml.training.best_state import BestState
from torchml.training.checkpoint import Checkpoint
from torchml.training.fingerprints import compute_data_fingerprint, compute_module_fingerprint
from torchml.training.objective import Objective
from torchml.training.optimizers import (
    WarmupCosineLR,
    create_optimizer,
    validate_optimizer,
    validate_scheduler,
)
from torchml.training.steps import StepRunner
from torchml.training.validation import Data, Scorer, run_scorer, to_python_numbers, validate

Callback = Callable[[int, dict[str, float]], bool | None]
Miner = Callable[[Tensor, Tensor], Any]

_PROGRESS_KEYS = ("loss", "knn_accuracy", "map_at_r")


def train(
    model: nn.Module,
    loss: nn.Module,
    loader: DataLoader[Any],
    validation: Data | Scorer | None = None,
    *,
    gallery: Data | None = None,
    epochs: int = 10,
    lr: float = 1e-3,
    backbone_lr: float | None = None,
    weight_decay: float = 1e-2,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    warmup_epochs: float = 0,
    miner: Miner | None = None,
    slice_size: int | None = None,
    keep_best: bool = False,
    patience: int | None = None,
    callbacks: Iterable[Callback] = (),
    checkpoint: str | PathLike[str] | None = None,
    accelerator: Accelerator | None = None,
    progress: bool = True,
) -> list[dict[str, float]]:
    """Train `model` and `loss` in place. On CUDA, the step is captured as a graph if it can be.

    Frozen modules stay in evaluation mode throughout. The whole model ends in it, on the
    accelerator's device, and the loss ends in the mode that it had.

    Args:
        model: Maps a batch of inputs to embeddings of shape (batch_size, embedding_dim).
        loss: Called as `loss(embeddings, labels)`.
        loader: Batches of (inputs, labels, ...), or dicts. The labels may be text.
        validation: Held-out samples in the same form, scored after each epoch and checked before
            the first. Or a function that returns the model's scores, such as `"map_at_r"`.
        gallery: The samples that the validation samples search. By default they search each other.
        epochs: The number of passes over `loader`.
        lr: The peak learning rate.
        backbone_lr: A separate one for `model.backbone`, or else for all but the metric layers.
        weight_decay: Decoupled decay of the Euclidean parameters.
        optimizer: Replaces `RiemannianAdamW` and the three settings above.
        scheduler: Replaces the cosine schedule. It is built on `optimizer`, and is stepped after
            each optimizer step.
        warmup_epochs: The epochs of linear warm-up before the cosine schedule. May be a fraction.
        miner: `miner(embeddings, labels)` gives the loss its third argument.
        slice_size: The micro-batch size for gradient caching, which takes the whole batch's step
            at the cost of a second forward pass. A batch norm sees one micro-batch.
        keep_best: End with the state that had the best `"map_at_r"` on `validation`, which may be
            the initial one. That score is then an optimistic estimate for new data.
        patience: For early stopping, the number of epochs without a better `"map_at_r"`.
        callbacks: Each is called after an epoch with its number, from 1, and its record, to which
            it may add numbers. Training ends if one returns True.
        checkpoint: A file to save to after each epoch. If it exists, training resumes from it. One
            from other data, another model or another loss raises an error.
        accelerator: Sets the device, mixed precision, gradient accumulation and trackers.
        progress: Show a progress bar.

    Returns:
        For each epoch, the mean `"loss"` and the scores of `validate`.

    Examples:
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> data = TensorDataset(torch.randn(64, 8), torch.arange(64) % 4)
        >>> model, loss = torchml.nn.Mahalanobis(8), torchml.nn.LMNNLoss()
        >>> history = train(model, loss, DataLoader(data, 32), data, epochs=2, progress=False)
        >>> len(history), "map_at_r" in history[-1]
        (2, True)
    """
    _validate_loader(loader, epochs)
    for name, size in {"slice_size": slice_size, "patience": patience}.items():
        require_positive_int(name, 1 if size is None else size)
    if not 0 <= warmup_epochs <= epochs:
        raise ValueError(f"warmup_epochs must be from 0 to epochs={epochs}, not {warmup_epochs}")
    options = {"keep_best": keep_best, "patience": patience, "a gallery": gallery is not None}
    if validation is None and (name := next(filter(options.get, options), "")):
        raise ValueError(f"{name} needs validation data to score the epochs on")
    if callable(validation) and gallery is not None:
        raise ValueError("a validation function must search the gallery itself")
    with ExitStack() as stack:
        stack.enter_context(preserve_accelerate_state(accelerator))
        accelerator, callbacks = accelerator or create_accelerator(), list(callbacks)
        if accelerator.ddp_handler is None:
            accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True)
        objective = Objective(model, loss, miner, slice_size, accelerator.device)
        if isinstance(loss, nn.Module):
            stack.callback(loss.train, loss.training)
        settings: dict[str, Any] = {"epochs": epochs, "lr": lr, "weight_decay": weight_decay}
        if optimizer is None:
            optimizer = create_optimizer(objective, lr, backbone_lr, weight_decay)
        elif (lr, backbone_lr, weight_decay) != (1e-3, None, 1e-2):
            raise ValueError("set lr, backbone_lr and weight_decay in optimizer, not beside it")
        else:
            validate_optimizer(optimizer, objective)
            group = optimizer.param_groups[0]
            settings |= {name: float(group.get(name, 0)) for name in ("lr", "weight_decay")}
        batches = accelerator.prepare(loader, device_placement=[False])
        epoch_steps = -(-len(batches) // accelerator.gradient_accumulation_steps)
        settings |= {"steps_per_epoch": epoch_steps, "warmup_epochs": warmup_epochs}
        settings |= {"optimizer": type(optimizer).__name__, "scheduler": type(scheduler).__name__}
        other_lrs = [float(group["lr"]) for group in optimizer.param_groups[1:]]
        settings |= {"other_group_lrs": str(other_lrs), "keep_best": keep_best}
        history: list[dict[str, float]] = []
        best_state = BestState(objective)

        def compute_scores() -> dict[str, float]:
            if validation is None:
                return {}
            if callable(validation):
                local_scores = run_scorer(validation, model, keep_best or patience is not None)
            else:
                local_scores = validate(model, validation, gallery)
            # Batch norms differ between ranks, which must all keep and stop at the same epoch.
            (scores,) = broadcast_object_list([local_scores])
            if keep_best:
                best_state.update(scores["map_at_r"])
            return scores

        # A scheduler wraps the optimizer's step, and under GradScaler Accelerate must wrap that.
        validate_scheduler(scheduler, optimizer, warmup_epochs)
        if scheduler is None:
            counts = epochs * epoch_steps, round(warmup_epochs * epoch_steps)
            scheduler = stack.enter_context(closing(WarmupCosineLR(optimizer, *counts)))
        runner = StepRunner(objective, optimizer, scheduler, accelerator)
        stack.callback(runner.close)
        with torch.random.fork_rng(devices=[]):
            compute_scores()  # Invalid validation data should not cost an epoch.
        is_stopped = False
        if checkpoint:
            objects = runner.get_stateful_objects() | ({"best": best_state} if keep_best else {})
            datasets: dict[str, Any] = {"dataset": loader}
            if keep_best and not callable(validation):
                datasets |= {"validation dataset": validation, "gallery": gallery}
            datasets = {name: data for name, data in datasets.items() if data is not None}
            fingerprints = {name: compute_data_fingerprint(x) for name, x in datasets.items()}
            for name, module in {"model": model, "loss": loss, "miner": miner}.items():
                fingerprints[name] = compute_module_fingerprint(module)
            saved = Checkpoint(Path(checkpoint), objects, settings, fingerprints)
            saved.restore()
            history, is_stopped = saved.history, saved.is_stopped
            if keep_best and history:
                compute_scores()  # The interrupted run may not have kept its best state.
        objective.reset_stale_memories(loader, is_resumed=bool(history))
        # Accelerate counts epochs from 0, which would repeat the batches of a used sampler.
        batches.set_epoch(first_epoch := getattr(loader.batch_sampler, "epoch", 0) + len(history))
        if isinstance(sampler := loader.batch_sampler, ClassBalancedSampler):
            sampler.set_epoch(first_epoch)  # Not every version passes it to a sharded sampler.
            (sampler.seed,) = broadcast_object_list([sampler.seed])
            stack.enter_context(sampler.undivided())  # Accelerate shards the batches.
        if accelerator.log_with and not accelerator.trackers:
            accelerator.init_trackers("torchml", to_python_numbers(settings))
            stack.callback(accelerator.trackers.clear)
            for tracker in accelerator.trackers:
                stack.callback(tracker.finish)
        is_hidden = not (progress and accelerator.is_main_process)
        total, initial = epochs * len(batches), len(history) * len(batches)
        progress_bar = tqdm(total=total, initial=initial, unit="step", disable=is_hidden)
        stack.enter_context(progress_bar)
        runs_user_code = bool(callbacks) or callable(validation)
        while len(history) < epochs and not (is_stopped or _should_stop_early(history, patience)):
            if checkpoint:
                _seed_epoch(saved.seed + len(history), accelerator.process_index, loader)
            mean_loss = runner.run_epoch(batches, len(history), progress_bar.update, runs_user_code)
            history.append(record := {"loss": mean_loss} | compute_scores())
            results = [callback(len(history), record) for callback in callbacks]
            is_stopped = bool(callbacks) and any(gather_object([any(map(_is_true, results))]))
            scores = {f"epoch/{name}": value for name, value in to_python_numbers(record).items()}
            accelerator.log(scores, step=len(history) * len(batches))
            progress_bar.set_postfix({key: record[key] for key in _PROGRESS_KEYS if key in record})
            if checkpoint and accelerator.is_main_process:
                saved.is_stopped = is_stopped
                saved.save()
        if keep_best:
            best_state.restore()
        objective.eval()
    if not any(record["loss"] for record in history):
        warnings.warn(
            "the loss was 0 throughout, so nothing was learned. It needs samples that share a "
            "label, and without a class memory they must share a batch: use ClassBalancedSampler",
            stacklevel=2,
        )
    return history


def _validate_loader(loader: DataLoader[Any], epochs: int) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a DataLoader, not a {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset) and not isinstance(loader.dataset, Sized):
        raise TypeError("the schedule needs an epoch's length, so give the dataset a __len__")
    if epochs < 1 or len(loader) == 0:
        raise ValueError(f"nothing to train on: {epochs} epochs of {len(loader)} batches")
    if isinstance(loader.sampler, ClassBalancedSampler):
        raise ValueError("ClassBalancedSampler gives whole batches, so pass it as batch_sampler=")


def _seed_epoch(seed: int, rank: int, loader: DataLoader[Any]) -> None:
    """Seed every generator that an epoch draws from, so that none needs saving."""
    # The offset of 2**20 per rank keeps the per-epoch seeds of different ranks distinct.
    set_seed(seed + (rank << 20))
    for owner in loader, loader.sampler:
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seed)


def _should_stop_early(history: list[dict[str, float]], patience: int | None) -> bool:
    if not (patience and history):
        return False
    scores = np.nan_to_num([record["map_at_r"] for record in history], nan=-np.inf)
    return len(scores) - 1 - int(scores.argmax()) >= patience


def _is_true(result: Any) -> bool:
    """Return whether `result` is a true boolean. A count from `file.write` must not stop a run."""
    is_boolean = getattr(result, "dtype", type(result)) in (bool, torch.bool)
    return is_boolean and bool(result)
