import numpy as np
import pandas as pd
import torch
from PIL import Image

from torchml import Gallery, plot


def test_nearest_images_skips_same_label_in_same_group():
    loaded_indices = []

    def load_image(index):
        loaded_indices.append(index)
        return Image.new("RGB", (4, 4))

    embeddings = {"model": torch.tensor([[0.0], [1], [3], [2]])}
    labels, groups = np.array([*"aaab"]), np.array([0, 0, 1, 0])
    plot.nearest_images(embeddings, labels, load_image, np.arange(4) == 0, groups=groups)
    assert loaded_indices == [0, 3, 2]


def test_embedding_map_merges_smallest_classes_in_legend():
    classes = ["_private", *map(str, range(19))]
    labels = pd.Series(np.repeat(classes, np.arange(20, 0, -1)), name="label")
    figure = plot.embedding_map(np.random.default_rng(0).normal(size=(len(labels), 3)), labels)
    entries = [text.get_text().strip() for text in figure.legends[0].texts]
    assert entries == ["_private", *classes[1:18], "others"]
    assert sum(len(points.get_offsets()) for points in figure.axes[0].collections) == len(labels)


def test_found_rows_draws_one_bar_per_neighbor():
    gallery = Gallery(np.array([[0.0], [1], [3]]), ["a", "b", "a"])
    axes = plot.found_rows([7], gallery.search(np.array([[0.75]]), k=2)).axes[0]
    np.testing.assert_allclose([bar.get_width() for bar in axes.patches], [0.25, 0.75])
    assert [tick.get_text() for tick in axes.get_yticklabels()] == ["b (row 1)", "a (row 0)"]
