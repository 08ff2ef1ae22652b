import math
from itertools import pairwise

import geoopt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchml.manifolds import SPD, PositiveDiagonal, UnitDetSPD

GEOOPT_SPD = geoopt.SymmetricPositiveDefinite()
MATRIX_MANIFOLDS = pytest.mark.parametrize("manifold", [SPD(), UnitDetSPD()], ids=str)
ALL_MANIFOLDS = pytest.mark.parametrize(
    "manifold", [SPD(), UnitDetSPD(), PositiveDiagonal()], ids=str
)
SIGNATURES = {
    "dist": "xy",
    "dist2": "xy",
    "logmap": "xy",
    "inner": "xuv",
    "expmap": "xu",
    "retr": "xu",
    "transp": "xyv",
    "retr_transp": "xuv",
    "transp_follow_retr": "xuv",
    "expmap_transp": "xuv",
}


def sample_inputs(manifold, *shape):
    """Return two points x and y, and two short tangent vectors u and v at x."""
    shape = shape + shape[-1:] * (manifold.ndim - 1)
    x, y = (manifold.random(*shape, dtype=torch.float64) for _ in range(2))
    u, v = (manifold.egrad2rgrad(x, torch.randn_like(x)) for _ in range(2))
    u, v = (0.5 * w / manifold.norm(x, w, keepdim=True) for w in (u, v))
    return {"x": x, "y": y, "u": u, "v": v}


@MATRIX_MANIFOLDS
@pytest.mark.parametrize("method", SIGNATURES)
def test_agrees_with_geoopt(manifold, method):
    inputs = sample_inputs(manifold, 2, 3, 5)
    arguments = [inputs[name] for name in SIGNATURES[method]]
    actual, expected = (
        getattr(manifold, method)(*arguments),
        getattr(GEOOPT_SPD, method)(*arguments),
    )
    # A retraction with determinant 1 is geoopt's, rescaled, a third-order difference.
    rescaled = isinstance(manifold, UnitDetSPD) and "retr" in method
    assert_close(actual, expected, **({"rtol": 1e-2, "atol": 1e-6} if rescaled else {}))


@pytest.mark.parametrize("method", ["dist", "dist2", "logmap", "inner", "expmap", "transp"])
def test_positive_diagonal_matches_spd_on_diagonal_matrices(method):
    inputs = sample_inputs(PositiveDiagonal(), 3, 5)
    arguments = [inputs[name] for name in SIGNATURES[method]]
    actual = getattr(PositiveDiagonal(), method)(*arguments)
    expected = getattr(SPD(), method)(*map(torch.diag_embed, arguments))
    assert_close(actual if actual.ndim == 1 else actual.diag_embed(), expected)


def test_distance_matches_closed_form():
    x, y = torch.tensor([1.0, 4.0]).diag(), torch.tensor([math.e**3, 4 * math.e**-4]).diag()
    assert SPD().dist(x, y).item() == pytest.approx(5)
    assert SPD().dist2(x, y, keepdim=True).shape == (1, 1)


@given(st.integers(0, 2**31), st.integers(2, 6))
def test_distance_is_invariant_to_congruence_and_inversion(seed, dim):
    torch.manual_seed(seed)
    x, y, *_ = sample_inputs(SPD(), dim).values()
    transform = torch.matrix_exp(0.5 * torch.randn_like(x))
    distance = SPD().dist(x, y)
    assert_close(SPD().dist(transform @ x @ transform.T, transform @ y @ transform.T), distance)
    assert_close(SPD().dist(y.inverse(), x.inverse()), distance)


@ALL_MANIFOLDS
@given(seed=st.integers(0, 2**31), dim=st.integers(2, 6))
def test_operations_satisfy_riemannian_identities(manifold, seed, dim):
    torch.manual_seed(seed)
    x, y, u, v = sample_inputs(manifold, 2, dim).values()
    grad = torch.randn_like(x)
    assert_close(manifold.expmap(x, manifold.logmap(x, y)), y)
    assert_close(manifold.dist(x, manifold.expmap(x, u)), manifold.norm(x, u))
    assert_close(manifold.inner(x, manifold.egrad2rgrad(x, grad), u), (grad * u).flatten(1).sum(1))
    new_point, transported = manifold.retr_transp(x, u, v)
    manifold.assert_check_vector_on_tangent(new_point, transported)
    assert_close(manifold.norm(new_point, transported), manifold.norm(x, v))


@ALL_MANIFOLDS
def test_frame_step_follows_riemannian_gradient(manifold):
    x = sample_inputs(manifold, 2, 4)["x"]
    grad = torch.randn_like(x)
    new_point = manifold.frame_step(x, grad, lambda gradient: 1e-7 * gradient)
    assert_close((new_point - x) / 1e-7, manifold.egrad2rgrad(x, grad), atol=1e-4, rtol=1e-4)


@MATRIX_MANIFOLDS
@pytest.mark.parametrize("method", [name for name in SIGNATURES if name != "dist"])
def test_operations_pass_gradcheck_at_identity(manifold, method):
    identity = torch.eye(3, dtype=torch.float64)
    inputs = {"x": identity, "y": identity, "u": 0 * identity, "v": torch.randn_like(identity)}
    arguments = [inputs[name].clone().requires_grad_() for name in SIGNATURES[method]]
    assert gradcheck(getattr(manifold, method), arguments)


def test_distance_to_itself_has_a_zero_gradient():
    x = torch.eye(3, requires_grad=True)
    SPD().dist(x, torch.eye(3)).backward()
    assert not x.grad.any()


def test_retraction_is_monotonic_in_step_length():
    x = torch.eye(3)
    entries = [SPD().retr(x, -length * x)[0, 0] for length in (0.1, 0.5, 1, 10, 1e4)]
    assert all(0 < b <= a * (1 + 1e-6) < 1 for a, b in pairwise(entries))


@ALL_MANIFOLDS
@pytest.mark.parametrize("initializer", [torch.zeros, torch.ones, torch.randn])
def test_projection_is_on_manifold_and_idempotent(manifold, initializer):
    point = manifold.projx(initializer(4, 4, dtype=torch.float64))
    assert manifold.fault(point) is None
    manifold.assert_check_point_on_manifold(point)
    assert_close(manifold.projx(point), point, rtol=0.1, atol=0)


def test_unit_determinant_is_checked():
    assert UnitDetSPD().check_point_on_manifold(torch.eye(3))
    assert not UnitDetSPD().check_point_on_manifold(2 * torch.eye(3))
    assert not UnitDetSPD().check_vector_on_tangent(torch.eye(3), torch.eye(3))


def test_squared_distance_compiles_as_one_graph(random_spd):
    x, y = random_spd(4), random_spd(4)
    compiled = torch.compile(SPD().dist2, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, y), GEOOPT_SPD.dist2(x, y))
