"""A CUDA device, instrumented like the simulated one."""

import warnings
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda:0")


class Recorder(TorchDispatchMode):
    """Counts the operations, and the host-device synchronizations that CUDA reports."""

    def __init__(self):
        super().__init__()
        self.operations, self.syncs = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = function(*args, **(kwargs or {}))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        name = function.overloadpacket.__name__
        self.operations[name] += not function.is_view
        self.syncs[name] += any(
            "called a synchronizing" in str(warning.message) for warning in caught
        )
        return result
