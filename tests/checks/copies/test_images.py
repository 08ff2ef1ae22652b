from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from torchml.checks.copies.images import group_duplicate_images, make_thumbnail
from torchml.checks.copies.near_duplicates import group_near_duplicates


def make_scene(seed, size, cells=(9, 9)):
    pixels = np.random.default_rng(seed).integers(40, 220, (*cells, 3), dtype="uint8")
    return Image.fromarray(pixels).resize(size)


def compress_image(image, quality):
    image.save(buffer := BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


def make_thumbnails(images):
    return np.stack([make_thumbnail(image) for image in images])


def group_images(images):
    short_sides = np.array([min(image.size) for image in images])
    return group_duplicate_images(make_thumbnails(images), short_sides, images.__getitem__)


def make_pan(seed, frame_count, step):
    scene = make_scene(seed, (step * frame_count + 128, 128), (3, step * frame_count // 64 + 3))
    return [scene.crop((step * i, 0, step * i + 128, 128)) for i in range(frame_count)]


def test_resaved_and_resized_images_are_duplicates_and_an_edited_one_is_not():
    images = []
    for seed in range(5):
        image = make_scene(seed, (160, 120))
        edited = image.copy()
        edited.paste("black", (70, 50, 76, 56))
        images += [
            image,
            compress_image(image, 70),
            compress_image(image.resize((80, 60)), 90),
            edited,
        ]
    groups = group_images(images).reshape(5, 4)
    assert (groups[:, :3] == groups[:, :1]).all()
    assert len(np.unique(groups)) == 10


@pytest.mark.parametrize("side", [24, 28, 32, 48, 64])
def test_small_jpeg_is_a_duplicate_of_its_source(side):
    images = [make_scene(seed, (side, side), (4, 4)) for seed in range(20)]
    groups = group_images(images + [compress_image(image, 75) for image in images])
    assert groups[:20].tolist() == groups[20:].tolist()
    assert len(set(groups)) == 20


def test_more_duplicates_than_candidates_form_one_group():
    image = make_scene(0, (160, 120))
    assert not group_images([compress_image(image, quality) for quality in range(60, 95)]).any()


def test_scratches_under_a_fixed_camera_are_different_images():
    rng, (y, x), images = np.random.default_rng(0), np.mgrid[:256, :256], []
    for index in range(8):
        pixels = 120 + 60 * np.sin(y / 40) * np.cos(x / 50) + rng.normal(0, 2, (256, 256))
        pixels[20 + 25 * index, 100:130] -= 50
        image = Image.fromarray(pixels.astype("uint8")).convert("RGB")
        images += [image, compress_image(image, 80)]
    groups = group_images(images)
    assert groups[::2].tolist() == groups[1::2].tolist()
    assert len(set(groups)) == 8


def test_video_frames_are_not_duplicates_by_transitivity():
    frames = [frame.convert("L").convert("RGB") for frame in make_pan(0, 150, 1)]
    groups = group_images(frames)
    assert len(set(groups)) < len(frames)
    assert max(np.ptp(np.flatnonzero(groups == group)) for group in set(groups)) < 16


def test_frames_of_a_long_video_are_one_near_duplicate_group():
    videos = [make_pan(seed, 120, 3) for seed in range(4)]
    thumbnails = make_thumbnails([frame for video in videos for frame in video])
    groups = group_near_duplicates(thumbnails, np.arange(480) // 240)
    assert groups.tolist() == np.arange(0, 480, 120).repeat(120).tolist()


def test_style_shared_with_other_classes_is_not_a_near_duplicate_group():
    rng, labels = np.random.default_rng(0), np.arange(40) % 4
    thumbnails = rng.integers(0, 255, (40, 8, 8, 3), "uint8").repeat(2, 1).repeat(2, 2)
    thumbnails[:12, 3:] = thumbnails[0, 3:]
    assert len(set(group_near_duplicates(thumbnails, labels))) >= 38
    labels[:12], labels[12:] = 0, np.arange(28) % 2
    assert len(set(group_near_duplicates(thumbnails, labels)[:12])) == 1
