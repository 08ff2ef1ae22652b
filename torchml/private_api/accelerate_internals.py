"""The state that Accelerate shares across a process, or accumulates in an `Accelerator`."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState


@contextmanager
def preserve_accelerate_state(accelerator: Accelerator | None) -> Iterator[None]:
    """Undo, on exit, what creating an `Accelerator` or calling `accelerator.prepare` changed.

    A new `Accelerator` resets the gradient accumulation of every other one, and fixes the device
    and precision of later ones. `prepare` registers objects that `save_state` would then save.
    """
    states = [GradientState._shared_state, AcceleratorState._shared_state]
    states.append(PartialState._shared_state)
    snapshots = [dict(state) for state in states]
    names = ("_models", "_optimizers", "_dataloaders", "step", "ddp_handler") if accelerator else ()
    attributes = {name: copy(getattr(accelerator, name)) for name in names}
    try:
        yield
    finally:
        for name, value in attributes.items():
            setattr(accelerator, name, value)
        for state, snapshot in zip(states, snapshots, strict=True):
            # The process group outlives the call, so the state that describes it must too.
            if state is not PartialState._shared_state or not torch.distributed.is_initialized():
                state.clear()
                state.update(snapshot)
