"""Each private interface still behaves as the package assumes."""

import gzip
import re
import subprocess
import sys
from numbers import Real

import pytest
import torch
from accelerate import Accelerator
from torch.autograd import forward_ad
from torch.testing import assert_close

from torchml.private_api import pandas_internals, sklearn_internals, torch_internals
from torchml.private_api.accelerate_internals import preserve_accelerate_state


def test_only_this_package_uses_private_interfaces(repository):
    pattern = re.compile(r"\b(torch|sklearn|accelerate|geoopt|timm)(\.\w+)*\._[A-Za-z]")
    paths = [path for path in repository.glob("torchml/**/*.py") if "private_api" not in path.parts]
    assert paths
    assert not [path for path in paths if pattern.search(path.read_text())]


def test_pickle_that_imports_geoopt_loads_after_import_torchml(tmp_path):
    from torchml.nn import Mahalanobis

    torch.save(Mahalanobis(3).weight, tmp_path / "weight.pt")
    script = """
import sys, torch, torchml
original_script = getattr(torch.jit, "script", None)
weight = torch.load(sys.argv[1], weights_only=False)
import geoopt
assert not geoopt.linalg.sym_logm(weight.detach()).any()
assert weight.manifold.check_point_on_manifold(geoopt.SymmetricPositiveDefinite().random(3, 3))
assert getattr(torch.jit, "script", None) is original_script
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "weight.pt"], check=True)


def test_parameter_constraints_reject_invalid_values():
    constraints = {
        "size": [sklearn_internals.Interval(Real, 1, None, closed="left")],
        "kind": [sklearn_internals.StrOptions({"a"})],
    }
    sklearn_internals.validate_parameter_constraints(constraints, {"size": 1, "kind": "a"}, "f")
    for name, value in [("size", 0), ("kind", "b")]:
        with pytest.raises(ValueError, match=name):
            sklearn_internals.validate_parameter_constraints(constraints, {name: value}, "f")


def test_pandas_handle_decompresses_by_suffix(tmp_path):
    (path := tmp_path / "table.csv.gz").write_bytes(gzip.compress(b"a,b"))
    with pandas_internals.get_handle(path, "rb", compression="infer", is_text=False) as handles:
        assert handles.handle.read() == b"a,b"


def test_private_kernels_compute_matrix_products():
    a, b = torch.randint(-9, 9, (2, 32, 32))
    assert torch_internals.multiply_int8(a.char(), b.char()).equal((a @ b).int())
    if torch_internals.HAS_ONEDNN_LINEAR:
        assert_close(torch_internals.apply_onednn_linear(a.float(), b.float()), (a @ b.T).float())


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU"
)
@pytest.mark.parametrize("weight_count", [1, 70])
def test_int8_linear_does_not_saturate_at_the_extreme_codes(weight_count):
    inputs, weight = (
        128 * torch.randint(2, (40, 50)),
        254 * torch.randint(2, (weight_count, 50)) - 127,
    )
    products = torch_internals.prepare_int8_linear(weight.char(), 64)(inputs.byte())
    assert products.equal(((inputs - 64) @ weight.T).float())


def test_capability_queries_return_booleans():
    assert {torch_internals.has_cpu_bfloat16(), torch_internals.has_cpu_vnni()} <= {True, False}
    assert torch_internals.has_fused_optimizer(torch.device("cpu"))
    assert not torch_internals.has_fused_optimizer(torch.device("meta"))


def test_compiled_submodules_are_detected():
    module = torch.nn.Sequential(torch.nn.ReLU())
    assert torch_internals.is_compiled(torch.compile(module, backend="eager"))
    assert not torch_internals.is_compiled(module)
    module[0].compile(backend="eager")
    assert torch_internals.is_compiled(module)


def test_assert_async_raises_its_message():
    with pytest.raises(RuntimeError, match="invalid"):
        torch_internals.assert_async(torch.tensor(False), "invalid")


def test_transforms_are_detected():
    assert not torch_internals.is_func_transform_active()
    assert torch.vmap(lambda x: x + torch_internals.is_func_transform_active())(torch.zeros(1)) == 1
    with forward_ad.dual_level():
        assert torch_internals.is_func_transform_active()


@pytest.mark.parametrize(
    "write", [lambda x: x.data.mul_(2), lambda x: x[0].fill_(3), lambda x: x.cpu().numpy()]
)
def test_watched_storage_reports_writes_and_keeps_its_address(write):
    tensor = torch.ones(4, 4)
    address = tensor.data_ptr()
    torch_internals.watch_storage(tensor)
    assert (tensor @ tensor).sum() == 64
    assert torch_internals.is_storage_unwritten(tensor)
    write(tensor)
    assert not torch_internals.is_storage_unwritten(tensor)
    assert tensor.data_ptr() == address


def test_storage_with_a_numpy_view_is_not_watched():
    tensor = torch.ones(4)
    tensor.numpy()
    torch_internals.watch_storage(tensor)
    assert not torch_internals.is_storage_unwritten(tensor)


def test_accelerate_state_is_restored():
    with preserve_accelerate_state(None):
        accelerator = Accelerator(gradient_accumulation_steps=4)
        with preserve_accelerate_state(accelerator):
            accelerator.prepare(torch.nn.Linear(2, 2))
            assert Accelerator().gradient_accumulation_steps == 1
        assert accelerator.gradient_accumulation_steps == 4
        assert not accelerator._models
