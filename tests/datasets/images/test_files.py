import pickle
import struct
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from torchml.datasets import ImageFolder, Preprocessing

PREPROCESSING = Preprocessing((3, 16, 16))
GRAY = np.add.outer(np.arange(16) * 3, np.arange(16) * 12).astype("uint8")
RGB = np.dstack([GRAY] * 3)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def scan_directory(root):
    return ImageFolder.scan(root, PREPROCESSING, labelled=False)


def save_array(pixels, **options):
    return lambda path: Image.fromarray(pixels).save(path, **options)


def save_16_bit_color(encode, pixels, scale, **options):
    return lambda path: path.write_bytes(encode(pixels.astype("uint16") * scale, **options))


def make_exif(*entries):
    """Return an EXIF block with orientation 6, and more (tag, type, count, value) `entries`."""
    entries = (274, 3, 1, b"\0\6"), *entries
    body = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries)) + body + bytes(4)


def make_swapped_profile():
    """Return the sRGB profile with its red and blue primaries exchanged."""
    return (
        SRGB_PROFILE.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    )


ENCODERS = {
    "gray.PNG": save_array(GRAY),
    "palette.gif": lambda path: Image.fromarray(GRAY).convert("P").save(path),
    "cmyk.JPG": lambda path: Image.fromarray(GRAY).convert("CMYK").save(path, quality=100),
    "16_bit.png": save_array(GRAY.astype("uint16") * 257),
    "16_bit.tiff": save_array(GRAY.astype("uint16") * 257),
    "12_bit.tif": save_array(GRAY.astype("uint16") * 16),
    "float.tif": save_array(GRAY.astype("float32") / 255),
    "rgb_16_bit.png": save_16_bit_color(imagecodecs.png_encode, RGB, 257),
    "rgb_12_bit.png": save_16_bit_color(imagecodecs.png_encode, RGB, 16),
    "rgb_12_bit.tif": save_16_bit_color(imagecodecs.tiff_encode, RGB, 16),
    "rgba_12_bit.png": save_16_bit_color(
        imagecodecs.png_encode, np.dstack([RGB, np.full(GRAY.shape, 4095)]), 16
    ),
    "gray_alpha_12_bit.png": save_16_bit_color(
        imagecodecs.png_encode, np.dstack([GRAY, np.full(GRAY.shape, 4095)]), 16
    ),
    "rotated.png": save_array(np.rot90(GRAY), exif=make_exif()),
    "rotated.tif": save_array(np.rot90(RGB), exif=make_exif()),
    "text_resolution.png": save_array(np.rot90(RGB), exif=make_exif((282, 2, 3, b"72"))),
    "float_unit.webp": save_array(
        np.rot90(RGB), exif=make_exif((296, 11, 1, b"\x3f\xc0")), lossless=True
    ),
    "corrupt_exif.png": save_array(RGB, exif=b"Exif\0\0not a TIFF header"),
    "corrupt_profile.png": save_array(RGB, icc_profile=b"not a profile"),
    "gray_with_rgb_profile.png": save_array(GRAY, icc_profile=SRGB_PROFILE),
    # Black pixels whose opacity encodes the image.
    "transparent.png": save_array(np.dstack([0 * RGB, 255 - GRAY])),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_every_encoding_decodes_to_the_same_pixels(name, tmp_path):
    ENCODERS[name](tmp_path / name)
    images = scan_directory(tmp_path)
    tensor, _ = images[0]
    np.testing.assert_allclose(tensor * 255, np.tile(GRAY, (3, 1, 1)), atol=2)
    with Image.open(tmp_path / name) as image:
        assert images.preprocessing(image).equal(tensor)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_icc_profile_is_applied_exactly_once(mode, tmp_path):
    image = Image.new("RGB", (16, 16), (204, 102, 0)).convert(mode)
    image.save(tmp_path / "a.png", icc_profile=make_swapped_profile())
    tensor, _ = scan_directory(tmp_path)[0]
    np.testing.assert_allclose(tensor[:, 0, 0] * 255, [0, 102, 204], atol=1)


def test_preprocessing_pickled_without_apply_icc_keeps_its_former_colors(tmp_path):
    image = Image.new("RGB", (16, 16), (204, 102, 0))
    image.save(tmp_path / "a.png", icc_profile=make_swapped_profile())
    preprocessing = Preprocessing((3, 16, 16))
    assert pickle.loads(pickle.dumps(preprocessing)).apply_icc
    del vars(preprocessing)["apply_icc"]
    images = ImageFolder.scan(tmp_path, pickle.loads(pickle.dumps(preprocessing)), labelled=False)
    np.testing.assert_allclose(images[0][0][:, 0, 0] * 255, [204, 102, 0], atol=0.01)
    ENCODERS["rgb_12_bit.png"](tmp_path / "a.png")
    images = ImageFolder.scan(tmp_path, images.preprocessing, labelled=False)
    np.testing.assert_array_equal(images.picture(0), RGB // 16)


def test_splits_scanned_separately_have_the_same_white_level(tmp_path):
    for split, values in {"train": [240, 4000], "val": [240]}.items():
        (tmp_path / split / "a").mkdir(parents=True)
        for value in values:
            save_array(np.full((8, 8), value, "uint16"))(tmp_path / split / f"a/{value}.png")
    train, val = (ImageFolder.scan(tmp_path / split, PREPROCESSING) for split in ("train", "val"))
    assert val[0][0].equal(train[0][0])


def test_srgb_profile_changes_no_pixel(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), "uint8")
    # Vendors' sRGB profiles differ in the last digits of their primaries.
    profile = bytearray(SRGB_PROFILE)
    (offset,) = struct.unpack_from(">I", profile, profile.index(b"gXYZ") + 4)
    profile[offset + 11] ^= 4
    assert ImageCms.getOpenProfile(BytesIO(profile)).tobytes() != SRGB_PROFILE
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=bytes(profile))
    np.testing.assert_array_equal(scan_directory(tmp_path).picture(0), pixels)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-120, -20, "float32"),
        (-1, 1, "float32"),
        (0, 1e-3, "float32"),
        (0, 6, "float32"),
        (-1024, 3071, "int32"),
    ],
)
def test_signed_and_float_images_use_the_full_output_range(low, high, dtype, tmp_path):
    ramp = np.linspace(0, 1, 64).repeat(64).reshape(64, 64)
    for name, fraction in {"a": ramp, "b": ramp / 2}.items():
        Image.fromarray((low + fraction * (high - low)).astype(dtype)).save(
            tmp_path / f"{name}.tif"
        )
    images = scan_directory(tmp_path)
    np.testing.assert_allclose(np.asarray(images.picture(0))[..., 0], 255 * ramp, atol=1)
    np.testing.assert_allclose(np.asarray(images.picture(1))[..., 0], 255 * ramp / 2, atol=1)


@pytest.mark.parametrize(
    ("value", "outlier", "dtype"),
    [(3000, 65535, "uint16"), (48000, 0, "uint16"), (187 / 255, 1e4, "float32"), (187, -1e4, "f4")],
)
def test_white_level_is_shared_and_ignores_outliers(value, outlier, dtype, tmp_path):
    uniform = np.full((32, 32), value, dtype)
    with_outlier = uniform.copy()
    with_outlier[0, 0] = outlier
    for index, pixels in enumerate([uniform, with_outlier, (uniform / 17).astype(dtype)]):
        Image.fromarray(pixels).save(tmp_path / f"{index}.tif")
    images = scan_directory(tmp_path)
    assert [np.median(images.picture(index)) for index in range(3)] == [187, 187, 11]


def test_200_megapixel_jpeg_is_downscaled_and_a_larger_file_raises(tmp_path):
    pixel_limit = Image.MAX_IMAGE_PIXELS
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    (tmp_path / "b.pgm").write_bytes(b"P5 30000 30000 255 ")
    images = scan_directory(tmp_path)
    image = images.picture(0)
    assert (image.size, image.getpixel((0, 0))) == ((4080, 3060), (90, 90, 90))
    with pytest.raises(OSError, match=r"b\.pgm cannot be read.*exceeds limit"):
        images.picture(1)
    assert pixel_limit == Image.MAX_IMAGE_PIXELS
