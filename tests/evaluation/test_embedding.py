import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from torchml import embed, retrieval_scores
from torchml.nn import Mahalanobis


@pytest.mark.parametrize(
    ("make_data", "expected"),
    [
        (TensorDataset, lambda y: y.tolist()),
        (lambda x, y: DataLoader(TensorDataset(x, y), 7), lambda y: y.tolist()),
        (
            lambda x, y: list(zip(x, map(str, y.tolist()), strict=True)),
            lambda y: [*map(str, y.tolist())],
        ),
        (lambda x, y: x, None),
        (lambda x, y: x.double().numpy(), None),
    ],
)
def test_embeds_in_evaluation_mode_and_restores_each_mode(make_data, expected, blobs, device):
    model = nn.Sequential(nn.Linear(6, 2), nn.Dropout(), nn.BatchNorm1d(2).eval()).to(device)
    embeddings, labels = embed(model, make_data(*blobs), batch_size=10)
    assert [module.training for module in model] == [True, True, False]
    assert_close(embeddings, model.eval().cpu()(blobs[0]))
    assert not embeddings.requires_grad
    assert labels is None if expected is None else labels.tolist() == expected(blobs[1])


def test_empty_data_raises():
    with pytest.raises(ValueError, match="empty"):
        embed(nn.Identity(), TensorDataset(torch.zeros(0, 2)))


def test_a_half_precision_model_that_starts_with_a_metric_takes_any_array(blobs):
    model = nn.Sequential(Mahalanobis(6), nn.Linear(6, 2)).bfloat16()
    embeddings, _ = embed(model, blobs[0].numpy()[::-1])
    assert_close(embeddings, model(blobs[0].flip(0).bfloat16()).float())


def test_tuple_error_suggests_tensor_dataset(blobs):
    with pytest.raises(TypeError, match="TensorDataset"):
        embed(nn.Identity(), blobs)


@pytest.mark.parametrize("wrap_data", [list, lambda data: DataLoader(data, 4)])
def test_nested_labels_keep_their_structure(wrap_data):
    data = [
        (
            torch.zeros(2),
            {"id": index, "tasks": [index % 2, f"n{index}", (index / 2, torch.ones(3))]},
        )
        for index in range(10)
    ]
    labels = embed(nn.Identity(), wrap_data(data), batch_size=4)[1]
    parity, names, (halves, vectors) = labels["tasks"]
    assert labels["id"].tolist() == list(range(10))
    assert parity.tolist() == [0, 1] * 5
    assert names.tolist() == [f"n{index}" for index in range(10)]
    assert (halves[-1], vectors.shape) == (4.5, (10, 3))


@pytest.mark.parametrize("missing_value", [None, float("nan")])
@pytest.mark.parametrize("missing_index", [0, 3, 4])
def test_missing_text_label_error_names_its_index(missing_value, missing_index):
    data = [
        (torch.randn(2), missing_value if index == missing_index else "ab"[index % 2])
        for index in range(5)
    ]
    with pytest.raises(ValueError, match=f"missing in row {missing_index}"):
        retrieval_scores(*embed(nn.Identity(), data, batch_size=2))
