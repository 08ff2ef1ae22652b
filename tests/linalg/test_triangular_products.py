import pytest
import torch
from torch.testing import assert_close

from torchml.linalg.products import multiply_triangular, triangular_gram


@pytest.mark.parametrize("shape", [(5, 5), (256, 256), (2, 300, 300)])
def test_triangular_products_equal_dense_products(shape, device):
    upper, dense = torch.randn(2, *shape, dtype=torch.float64, device=device)
    upper = upper.triu()
    assert_close(multiply_triangular(upper, dense), upper @ dense)
    assert_close(multiply_triangular(upper, dense.triu(), True), upper @ dense.triu())
    assert_close(triangular_gram(upper), upper.mT @ upper)
