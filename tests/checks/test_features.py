import pandas as pd
import pytest
import scipy.sparse
import torch

import torchml
from torchml.checks.features import to_float_tensor


@pytest.mark.parametrize("features", [scipy.sparse.eye_array(2), pd.DataFrame({"a": ["x", "y"]})])
@pytest.mark.parametrize("function", [torchml.Gallery, torchml.fit_head, torchml.retrieval_scores])
def test_sparse_or_text_features_raise_type_error(features, function):
    with pytest.raises(
        TypeError, match=f"dense numbers, and this {type(features).__name__} is not"
    ):
        function(features, [0, 0])


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**24, torch.float32), (-(2**24) - 1, torch.float64)]
)
def test_integers_are_converted_exactly(value, dtype):
    features = to_float_tensor([[value]])
    assert (features.item(), features.dtype) == (value, dtype)
