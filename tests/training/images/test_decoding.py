import pytest
import torch
from torch.testing import assert_close

from torchml.datasets import ImageFolder, Preprocessing
from torchml.training.images import decoding
from torchml.training.images.decoding import ImageDecoder, normalize_pixels

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("size", "interpolation", "crop_mode"),
    [
        ((32, 32), "bicubic", "center"),
        ((64, 32), "bicubic", "center"),
        ((24, 56), "bilinear", "squash"),
        ((32, 32), "bilinear", "border"),
        ((32, 32), "lanczos", "center"),
    ],
)
def test_batches_match_preprocessing(photos, size, interpolation, crop_mode, exact, device):
    preprocessing = Preprocessing((3, *size), interpolation, MEAN, STD, 0.9, crop_mode)
    images = ImageFolder.scan(photos, preprocessing).subset(range(0, 48, 8))
    ((pixels, sizes),) = ImageDecoder(images, exact).iterate_batches(device)
    inputs = normalize_pixels(pixels.to(device), preprocessing)
    expected = torch.stack([images[index][0] for index in range(6)])
    assert_close(inputs.cpu(), expected, rtol=0, atol=1e-5 if exact else 2.01 / 255 / min(STD))
    assert (inputs.cpu() - expected).abs().mean() < 0.5 / 255 / min(STD)
    assert inputs.is_contiguous(memory_format=torch.channels_last)
    assert sizes.tolist() == [[48, 40]] * 6


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_batches_keep_their_order_and_the_random_state(images, options, monkeypatch):
    monkeypatch.setattr(decoding, "get_loader_options", lambda *_: options)
    decoder, random_state = ImageDecoder(images, exact=False), torch.get_rng_state()
    batches = [pixels for pixels, _ in decoder.iterate_batches(torch.device("cpu"))]
    assert torch.cat(batches).equal(torch.stack([decoder[index][0] for index in range(48)]))
    assert len(batches) == 2
    assert torch.get_rng_state().equal(random_state)
