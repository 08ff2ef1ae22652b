"""An accelerator that computes on the CPU, and rejects what MPS or deterministic CUDA would.

It registers a device permanently, so it must run in a separate process.
"""

from collections import Counter
from operator import call

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten

COPIES = {"_to_copy", "copy_", "_copy_from"}
INDEXING = {"index", "index_put_", "index_put", "_index_put_impl_"}
SYNCHRONIZING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
SYNCHRONIZING |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave.Tensor"}
SYNCHRONIZING |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}
# MPS lacks the first two, and CUDA has no deterministic form of the others.
UNSUPPORTED = {"take", "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "median.dim"}
UNSUPPORTED |= {"nanmedian.dim", "histc", "put_"}


class Backend(_DummyBackendModule):
    """Like MPS, it has its own random generator, which `torch.utils.checkpoint` overlooks."""

    random_state = torch.Generator().manual_seed(0).get_state()

    def get_rng_state(self, device=None):
        return Backend.random_state

    def set_rng_state(self, state, device=None):
        Backend.random_state = state

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


torch.Generator = Generator
_setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim:0")
torch.Tensor.is_mps = property(lambda tensor: tensor.device.type == "sim")
torch.autograd.set_multithreading_enabled(False)


def map_tree(function, value):
    """`tree_map` for an operation's arguments or results, in a fraction of its time."""
    if isinstance(value, list | tuple):
        return type(value)([map_tree(function, item) for item in value])
    if isinstance(value, dict):
        return {name: map_tree(function, item) for name, item in value.items()}
    return function(value)


def is_simulated(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "sim"


def alias_storage(target, storage, like):
    layout = storage, like.storage_offset(), like.shape, like.stride()
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return aten.set_.source_Storage_storage_offset.redispatch(keys, target, *layout)


def to_host(value):
    if not is_simulated(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return alias_storage(torch.empty(0, dtype=value.dtype), value.untyped_storage().host, value)


def to_device(tensor, storages, target=None):
    assert tensor.dtype != torch.float64, "MPS has no float64"
    host = tensor.untyped_storage()
    storage = next(
        (candidate for candidate in storages if candidate.host._cdata == host._cdata), None
    )
    if storage is None or storage.nbytes() != host.nbytes():
        storage = torch._C._construct_storage_from_data_pointer(
            host.data_ptr(), DEVICE, host.nbytes()
        )
        storage.host = host
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return alias_storage(target, storage, tensor)


def call_with_device_rng(function, *args, **kwargs):
    with torch.random.fork_rng([], device_type="cpu"):
        torch.set_rng_state(Backend.random_state)
        result = function(*args, **kwargs)
        Backend.random_state = torch.get_rng_state()
    return result


class SimulatedDevice(TorchDispatchMode):
    """Counts the device's operations, except views, and its host-device synchronizations."""

    def __init__(self):
        super().__init__()
        self.operations, self.syncs = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = []
        map_tree(leaves.append, (args, kwargs))
        if not any(map(is_simulated, leaves)):
            return function(*args, **kwargs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.record_operation(function, args, kwargs, tensors)
        if function is aten._copy_from.default:
            function, args = aten.copy_.default, (args[1], args[0])
        pairs = {id(tensor): (tensor, to_host(tensor)) for tensor in tensors}
        inner = map_tree(
            lambda x: pairs[id(x)][1] if id(x) in pairs else to_host(x), (args, kwargs)
        )
        run = call_with_device_rng if torch.Tag.nondeterministic_seeded in function.tags else call
        result = run(function, *inner[0], **inner[1])
        if kwargs.get("device") is not None and not is_simulated(kwargs["device"]):
            return result.clone()
        storages = [tensor.untyped_storage() for tensor in tensors if is_simulated(tensor)]

        def wrap_output(tensor):
            for original, host in pairs.values():
                if tensor is host and not function.is_view:
                    is_same = (original.shape, original.stride()) == (host.shape, host.stride())
                    return original if is_same else to_device(host, storages, original)
            return to_device(tensor, storages)

        return map_tree(lambda x: wrap_output(x) if isinstance(x, torch.Tensor) else x, result)

    def record_operation(self, function, args, kwargs, tensors):
        name = function.overloadpacket.__name__
        names = {name, function.__name__}
        assert not names & UNSUPPORTED, f"{function} is unsupported"
        assert name != "bincount" or len(args) < 2 or args[1] is None, "bincount has weights"
        host_tensors = [tensor for tensor in tensors if not is_simulated(tensor) and tensor.ndim]
        syncs = bool(names & SYNCHRONIZING)
        if name in COPIES:
            source = args[1] if name == "copy_" else args[0]
            target = kwargs.get("device") or args[name == "_copy_from"]
            is_queued = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            syncs = is_simulated(source) != is_simulated(target) and not is_queued
        elif name in INDEXING:
            assert is_simulated(args[0]), f"{function} indexes the host from the device"
            syncs = bool(host_tensors) or any(
                i is not None and i.dtype == torch.bool for i in args[1]
            )
        elif not name.endswith("_like") and not name.startswith("new_"):
            assert not host_tensors, f"{function} mixes the host's tensors with the device's"
        self.operations[name] += not function.is_view
        self.syncs[name] += syncs


def _dispatch_without_mode(function, *args, **kwargs):
    with _disable_current_modes():
        return SimulatedDevice().__torch_dispatch__(function, (), args, kwargs)


# `torch.tensor(..., device=)` and a few others switch dispatch modes off.
_library = torch.library.Library("_", "IMPL")
_library.fallback(_dispatch_without_mode, "PrivateUse1")
