import pytest
import torch
from torch.testing import assert_close

from torchml.nn import Mahalanobis, MLKRLoss


def test_layer_learns_from_continuous_target(fit):
    x, x_test = torch.randn(2, 200, 6)
    layer, loss = Mahalanobis(6), MLKRLoss()
    before = loss(layer(x_test), x_test[:, 0].square())
    fit(layer, loss, x, x[:, 0].square(), count=60, lr=0.1)
    assert loss(layer(x_test), x_test[:, 0].square()) < before / 3


def test_loss_ignores_target_scale_and_missing_targets():
    z, y, loss = torch.randn(30, 4), torch.randn(30), MLKRLoss()
    assert_close(loss(z, 50 * y + 3), loss(z, y))
    assert_close(
        loss(z, torch.cat([y[:28], torch.tensor([torch.nan, -100])])), loss(z[:28], y[:28])
    )


@pytest.mark.parametrize("count", [1, 2, 9])
def test_degenerate_batch_has_finite_gradient(count):
    z = torch.ones(count, 3, requires_grad=True)
    MLKRLoss()(z, torch.full((count,), 0.1)).backward()
    assert z.grad.isfinite().all()
    with pytest.raises(ValueError, match="targets has shape"):
        MLKRLoss()(z, torch.ones(count + 1))


def test_constant_targets_warn():
    loss, embeddings = MLKRLoss(), torch.randn(8, 3, requires_grad=True)
    with pytest.warns(UserWarning, match="MLKRLoss was 0 for 32 batches"):
        [loss(embeddings, torch.ones(8)) for _ in range(32)]
