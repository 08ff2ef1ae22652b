import copy
import pickle
from io import BytesIO

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from torchml.checks.class_indices import align_class_indices, attach_classes, get_classes
from torchml.nn import LMNNLoss

CLASSES = ["ant", "bee", "cat"]


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_indexing_and_pickling_preserve_classes_and_arithmetic_drops_them(convert):
    labels = attach_classes(convert([2, 0, 1]), CLASSES)
    for result in (labels[1:], labels[labels > 0], pickle.loads(pickle.dumps(labels))):
        assert get_classes(result) == CLASSES
    plain = convert([2, 0, 1])
    assert type(labels % 2) is type(plain)
    assert type(labels.max()) is type(labels[0]) is type(plain[0])
    assert repr(labels) == repr(plain)
    assert copy.deepcopy(labels).tolist() == [2, 0, 1]


def test_tensor_keeps_classes_through_copies_and_torch_load():
    labels = attach_classes(torch.tensor([2, 0, 1]), CLASSES)
    torch.save(labels, buffer := BytesIO())
    loaded = torch.load(BytesIO(buffer.getvalue()), weights_only=True)
    for result in (loaded, labels.to(torch.int32), labels.cpu().numpy(), labels.clone()):
        assert (result.tolist(), get_classes(result)) == ([2, 0, 1], CLASSES)


def test_alignment_appends_new_classes_and_keeps_the_ignore_index():
    labels = attach_classes(np.array([0, 1, 2, -100]), CLASSES)
    assert align_class_indices(labels, ["cat", "dog"]).tolist() == [2, 3, 0, -100]
    assert align_class_indices(labels, None) is labels


@pytest.mark.parametrize(("convert", "join"), [(np.array, np.hstack), (torch.tensor, torch.cat)])
def test_concatenation_aligns_different_numberings(convert, join):
    first = attach_classes(convert([2, 0]), CLASSES)
    second = attach_classes(convert([0, 1, -100]), ["cat", "dog"])
    joined = join([first, second])
    assert (joined.tolist(), get_classes(joined)) == ([2, 0, 2, 3, -100], [*CLASSES, "dog"])
    assert get_classes(join([first[:1], first[1:]])) == CLASSES
    assert get_classes(join([first, convert([0])])) is None
    assert second.tolist() == [0, 1, -100]


def test_conversions_preserve_classes_and_in_place_arithmetic_drops_them():
    tensor = attach_classes(torch.tensor([2, 0, 1]), CLASSES)
    array = tensor.numpy()
    for result in (
        tensor.int(),
        tensor.view(-1),
        *tensor.split(2),
        array.copy(),
        array.astype("i"),
    ):
        assert get_classes(result) == CLASSES
    assert get_classes(array.astype(str)) is None
    tensor += 1
    array += 1
    assert get_classes(tensor) is get_classes(array) is None


def test_loaders_and_losses_treat_the_labels_as_a_plain_tensor():
    embeddings, plain = torch.randn(6, 3), torch.arange(6) % 3
    labels = attach_classes(plain, CLASSES)
    _, batch_labels = next(iter(DataLoader(TensorDataset(embeddings, labels), 6)))
    torch.testing.assert_close(batch_labels, plain, allow_subclasses=False)
    for loss in (torch.nn.CrossEntropyLoss(), LMNNLoss().eval()):
        actual, expected = loss(embeddings, labels), loss(embeddings, plain)
        assert (type(actual), actual.item()) == (torch.Tensor, expected.item())
