import weakref

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

from torchml.linalg import absm, cholesky, expm, invert_triangular, logm, matmul, sqrtm
from torchml.linalg.custom_backward import custom_backward


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced", "expanded"])
def test_matmul_matches_torch_output_and_gradients(layout):
    def make_matrix(row_count, column_count):
        return {
            "contiguous": torch.randn(row_count, column_count),
            "transposed": torch.randn(column_count, row_count).T,
            "sliced": torch.randn(row_count, 2 * column_count)[:, ::2],
            "expanded": torch.randn(column_count).expand(row_count, column_count),
        }[layout].requires_grad_()

    a, b, weights = make_matrix(200, 170), make_matrix(170, 190), make_matrix(200, 190).detach()
    actual, expected = matmul(a, b), a @ b
    assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    grads = [torch.autograd.grad(product, (a, b), weights) for product in (actual, expected)]
    assert_close(*grads, atol=1e-3, rtol=1e-4)


def test_cholesky_passes_gradcheck_and_gradgradcheck(random_spd):
    matrix = random_spd(2, 4).requires_grad_()
    assert_close(cholesky(matrix), torch.linalg.cholesky(matrix, upper=True))
    assert gradcheck(cholesky, matrix, check_forward_ad=True)
    assert gradgradcheck(cholesky, matrix)


def test_blocked_inverse_and_cholesky_gradient_match_torch(random_spd):
    matrix = random_spd(521).requires_grad_()  # Above the dimension where backward inverts L.
    actual, expected = cholesky(matrix), torch.linalg.cholesky(matrix, upper=True)
    assert_close(invert_triangular(actual), expected.inverse())
    weights = torch.randn_like(matrix)
    assert_close(*(torch.autograd.grad(factor, matrix, weights) for factor in (actual, expected)))


@pytest.mark.parametrize("entry", [-1.0, 0.0, torch.nan, torch.inf])
def test_cholesky_rejects_non_spd_matrix(entry):
    with pytest.raises(ValueError, match="positive definite"):
        cholesky(torch.tensor([1.0, entry, 1.0]).diag())


@pytest.mark.parametrize("function", [expm, logm, sqrtm])
def test_matrix_functions_agree_with_scipy(function, random_spd):
    matrix = random_spd(5)
    expected = getattr(scipy.linalg, function.__name__)(matrix.numpy())
    np.testing.assert_allclose(function(matrix), expected)


@pytest.mark.parametrize("function", [expm, logm, sqrtm, absm])
@pytest.mark.parametrize("eigenvalues", [[1, 1, 1], [2, 2, 5], [2, 2 + 1e-9, 5], [0.5, 1, 3]])
def test_matrix_functions_are_differentiable_at_repeated_eigenvalues(function, eigenvalues):
    basis = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    matrix = basis * torch.tensor(eigenvalues, dtype=torch.float64) @ basis.T
    assert gradcheck(function, matrix.requires_grad_())
    assert gradgradcheck(function, matrix)


def test_expm_float32_gradient_is_accurate_near_zero():
    matrix = (1e-7 * torch.randn(4, 4)).requires_grad_()
    expm(matrix).sum().backward()
    assert_close(matrix.grad, torch.ones(4, 4))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_large_matmul_supports_forward_ad_and_torch_func(requires_grad):
    a, b, direction = torch.randn(3, 200, 200)
    b.requires_grad_(requires_grad)
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(matmul(forward_ad.make_dual(a, direction), b)).tangent
    for tangent in (dual, torch.func.jvp(lambda a: matmul(a, b), (a,), (direction,))[1]):
        assert_close(tangent, direction @ b, atol=1e-3, rtol=1e-4)
    gradient = torch.func.grad(lambda a: (matmul(a, b) * direction).sum())(a)
    assert_close(gradient, direction @ b.T, atol=1e-3, rtol=1e-4)


def test_cholesky_with_cached_factor_passes_gradcheck(random_spd):
    def factorize_cached(matrix):
        return cholesky(matrix, cached_factor=cholesky(matrix).detach())

    matrix = random_spd(3).requires_grad_()
    assert gradcheck(factorize_cached, matrix, check_forward_ad=True)
    assert gradgradcheck(factorize_cached, matrix)


def test_third_derivative_of_matrix_function_raises(random_spd):
    matrix, grad = random_spd(3), torch.func.grad
    with pytest.raises(NotImplementedError, match="first and second"):
        grad(lambda c: grad(lambda b: grad(lambda a: logm(a).sum())(b).sum())(c).sum())(matrix)


def test_custom_backward_frees_tensors_after_backward():
    output_refs = []

    @custom_backward
    def exp(x):
        output_refs.append(weakref.ref(value := x.exp()))
        return value, lambda grad: grad * value

    x = torch.randn(3, requires_grad=True)
    total = exp(x).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(total, x, retain_graph=True)[0], x.exp())
        assert output_refs[-1]() is None
