import pickle
import struct
import zlib
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from eyolox.data.load import inspect_dataset
from eyolox.errors import EyoloxError
from eyolox.imaging.header import read_header
from eyolox.imaging.images import (
    WRITABLE_SUFFIXES,
    downscale_to_fit,
    read_image,
    read_image_reduced,
    resize_to_fit,
    to_bgr,
    write_image,
)
from tests.data.samples import write_file, write_noise_image


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tif"])
def test_common_formats_equal_opencv(tmp_path, suffix):
    path = write_noise_image(tmp_path / f"a{suffix}")
    expected = cv2.imread(str(path))
    assert np.array_equal(read_image(path.rename(tmp_path / f"café猫{suffix}")), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    path = write_noise_image(tmp_path / f"a{suffix}", (30, 20), orientation)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))[..., ::-1]
    assert np.array_equal(read_image(path), expected)
    assert read_header(path).oriented_hw == expected.shape[:2]
    if suffix != ".tif":
        assert read_image(path, apply_exif=False).shape == (20, 30, 3)
        assert np.array_equal(to_bgr(Image.open(path)), expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("min_value", "max_value", "expected"),
    [(480, 4080, (30, 255)), (256, 65535, (1, 255)), (7, 200, (7, 200)), (29000, 29400, (0, 255))],
)
def test_16_bit_images_are_scaled_by_used_depth(tmp_path, channels, min_value, max_value, expected):
    pixels = np.full((4, 4, channels), min_value, np.uint16)
    pixels[0] = max_value
    cv2.imwrite(str(tmp_path / "a.png"), pixels)
    image = read_image(tmp_path / "a.png")
    assert (image.shape, image.dtype, image.min(), image.max()) == ((4, 4, 3), np.uint8, *expected)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("colors", [(0,), (255,), (0, 255)])
def test_objects_on_transparency_stay_visible(tmp_path, mode, colors):
    pixels = np.full((3, 3, 4), (colors[0],) * 3 + (0,), np.uint8)
    for row, color in enumerate(colors):
        pixels[row] = (color, color, color, 255)
    Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    gray = read_image(tmp_path / "a.png")[:, 0, 0].astype(int)
    assert all(
        gray[row] == color and abs(gray[2] - color) > 100 for row, color in enumerate(colors)
    )


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("P", "a.gif")])
def test_cmyk_and_palette_images_are_converted(tmp_path, mode, name):
    Image.new("RGB", (8, 8), "red").convert(mode).save(tmp_path / name)
    assert np.allclose(read_image(tmp_path / name), (0, 0, 255), atol=3)


@pytest.mark.parametrize("read_function", [read_image, read_header])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.98])
def test_truncated_files_are_rejected(tmp_path, read_function, suffix, fraction):
    data = write_noise_image(tmp_path / f"a{suffix}").read_bytes()
    with pytest.raises(EyoloxError, match=f"b{suffix}"):
        read_function(write_file(tmp_path / f"b{suffix}", data[: int(fraction * len(data))]))


def test_data_after_jpeg_end_marker_is_accepted(tmp_path):
    path = write_noise_image(tmp_path / "a.jpg")
    assert np.array_equal(
        read_image(write_file(tmp_path / "b.jpg", path.read_bytes() + b"SEFT")), read_image(path)
    )


def test_missing_file_error_is_picklable(tmp_path):
    with pytest.raises(EyoloxError, match="No such file") as exc_info:
        read_image(tmp_path / "a.jpg")
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_pixel_limit_is_checked_from_header(tmp_path):
    data = bytearray(write_noise_image(tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(EyoloxError, match="50000×50000 is more than the limit"):
        read_image(write_file(tmp_path / "a.png", bytes(data)))


@pytest.mark.parametrize(
    ("size_px", "shape"), [(100, (100, 50)), (101, (200, 100)), (900, (800, 400))]
)
def test_reduced_decoding_keeps_enough_pixels(tmp_path, size_px, shape):
    path = write_noise_image(tmp_path / "a.jpg", (800, 400), orientation=6)
    image, full_hw = read_image_reduced(path, (size_px, size_px))
    assert (image.shape[:2], full_hw) == (shape, (800, 400))


def test_to_bgr_converts_arrays_and_rejects_invalid_shapes():
    assert to_bgr(np.full((2, 2), 0.5)).tolist() == [[[128] * 3] * 2] * 2
    assert to_bgr(np.full((1, 1, 3), (1, 2, 3))).tolist() == [[[1, 2, 3]]]
    for shape in [(3, 8, 8), (0, 8, 3), (8,)]:
        with pytest.raises(EyoloxError, match="channels last"):
            to_bgr(np.zeros(shape, np.uint8))


@given(st.tuples(*[st.integers(1, 300)] * 4))
def test_resize_matches_yolox(sizes):
    height, width, *size_hw = sizes
    resized_image, ratio = resize_to_fit(np.zeros((height, width, 3), np.uint8), size_hw)
    assert ratio == min(size_hw[0] / height, size_hw[1] / width)
    assert resized_image.shape == (int(height * ratio) or 1, int(width * ratio) or 1, 3)


def test_written_image_round_trips(tmp_path):
    image = read_image(write_noise_image(tmp_path / "a.png"))
    write_image(tmp_path / "new" / "猫.PNG", image)
    assert np.array_equal(read_image(tmp_path / "new" / "猫.PNG"), image)
    with pytest.raises(EyoloxError, match="suffix"):
        write_image(tmp_path / "a.txt", image)


@pytest.mark.parametrize("suffix", sorted(WRITABLE_SUFFIXES))
def test_every_listed_format_is_written_and_read(tmp_path, suffix):
    write_image(tmp_path / f"a{suffix}", np.full((40, 50, 3), (255, 0, 0), np.uint8))
    assert read_image(tmp_path / f"a{suffix}")[20, 20] == pytest.approx([255, 0, 0], abs=8)


@given(st.integers(0, 99), st.integers(130, 2100), st.integers(130, 2100))
def test_reduced_decoding_matches_downscaled_array(seed, height, width):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width), np.uint8)
    with TemporaryDirectory() as directory:
        write_image(path := f"{directory}/a.jpg", np.dstack([noise] * 3))
        reduced_image, full_hw = read_image_reduced(path, (64, 64))
        by_path, as_array = (
            downscale_to_fit(reduced_image, (64, 64), full_hw),
            downscale_to_fit(read_image(path), (64, 64)),
        )
    assert abs(by_path.astype(int) - as_array).mean() < 1


@pytest.mark.parametrize(
    ("scale", "peak_value"), [(1 / 255, 1.0000001), (1 / 255, 1.1), (1, 255.001), (1, 280)]
)
def test_out_of_range_floats_are_clipped(scale, peak_value):
    image = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    float_image, image[0], image[1] = image * np.float32(scale), 255, 0
    float_image[0], float_image[1] = peak_value, 255 * scale - peak_value
    assert np.array_equal(to_bgr(float_image), image)


@pytest.mark.parametrize("pixel", [0, 4096, 65535])
@pytest.mark.parametrize("values", [(0, 4096), (7000, 7100)], ids=["12 bits", "a narrow band"])
def test_single_outlier_does_not_affect_other_pixels(values, pixel):
    image = np.random.default_rng(0).integers(*values, (40, 40), np.uint16)
    initial_bgr, image[0, 0] = to_bgr(image), pixel
    assert np.array_equal(to_bgr(image)[1:], initial_bgr[1:])


@pytest.mark.parametrize("hot_region", [np.s_[7, 7:9], np.s_[7:10, 7:10], np.s_[:, 7]])
def test_hot_pixel_cluster_does_not_affect_other_pixels(hot_region):
    image = np.random.default_rng(0).integers(0, 4096, (40, 40), np.uint16)
    expected = to_bgr(image)
    image[hot_region], expected[hot_region] = 65535, 255
    assert np.array_equal(to_bgr(image), expected)


def test_thin_bright_lines_keep_their_values():
    image = np.full((40, 40), 100, np.uint16)
    image[:, 10:12], image[:, 20:22] = 600, 4000
    assert to_bgr(image)[5, [0, 10, 20], 0].tolist() == [6, 37, 250]


def test_downscaling_preserves_mean():
    image = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    assert downscale_to_fit(image, (64, 64)).mean() == pytest.approx(image.mean(), abs=0.02)


@pytest.mark.parametrize("is_planar", ["contig", "separate"])
@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (np.uint8([40, 60, 80, 200]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (np.uint16([40, 60, 80]) * 257, {"photometric": "minisblack", "compression": "lzw"}),
        (np.float32([40, 60, 80]) / 255, {"photometric": "rgb"}),
    ],
    ids=["near-infrared", "gdal", "float"],
)
def test_tiff_bands_follow_photometric_tags(tmp_path, bands, options, is_planar):
    image = np.tile(bands, (20, 30, 1))
    stored_pixels = image if is_planar == "contig" else np.moveaxis(image, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", stored_pixels, planarconfig=is_planar, **options)
    assert read_image(tmp_path / "a.tif").tolist() == [[[80, 60, 40]] * 30] * 20


def test_tiff_above_pillow_limit_is_read_unless_truncated(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((14_000, 14_000), np.uint8), compression="zstd")
    assert read_header(tmp_path / "a.tif").stored_hw == (14_000, 14_000)
    assert read_image(tmp_path / "a.tif").shape == (14_000, 14_000, 3)
    with pytest.raises(EyoloxError, match="truncated"):
        read_header(write_file(tmp_path / "b.tif", (tmp_path / "a.tif").read_bytes()[:-50]))


def test_16_bit_ramp_is_unclipped_and_small_hot_target_sets_range():
    gradient_image = to_bgr(np.linspace(0, 19_600, 10_000).astype(np.uint16).reshape(100, 100))
    assert gradient_image.max() == 19_600 // 256
    thermal_image = np.random.default_rng(0).integers(6990, 7010, (512, 640), np.uint16)
    thermal_image[:2, :2] = 7400
    assert to_bgr(thermal_image).mean() < 10


def make_thermal_scene():
    """Return smooth values from 0 to 1, with sensor noise."""
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.random((6, 6)), (200, 200)) + rng.normal(0, 0.003, (200, 200))
    return (scene - scene.min()) / np.ptp(scene)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "value_range", [(18, 33), (20, 120), (-20, 15), (-40, -25), (65, 91), (250, 300), (291, 306)]
)
def test_temperature_unit_does_not_affect_the_image(value_range, channel_count):
    scene = np.dstack([make_thermal_scene()] * channel_count)
    expected = to_bgr(np.uint16(29_000 + 1000 * scene)).astype(int)
    assert np.ptp(expected) == 255
    assert abs(to_bgr(np.float32(np.interp(scene, (0, 1), value_range))) - expected).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "fill_value", "is_declared", "row_count"),
    [
        (np.uint16, 0, True, 80),
        (np.uint16, 0, False, 80),
        (np.uint16, 65535, True, 80),
        (np.int16, -9999, False, 80),
        (np.float32, np.nan, False, 80),
        (np.float32, float(np.finfo(np.float32).min), True, 80),
        pytest.param(np.uint16, 40_000, False, 2, id="hot patch"),
        pytest.param(np.uint16, 20_000, False, 4, id="cold patch"),
    ],
)
def test_no_data_and_outliers_keep_contrast(tmp_path, dtype, fill_value, is_declared, row_count):
    scene = (29_000 + 1000 * make_thermal_scene()).astype(dtype)
    image = np.vstack([scene, np.full((row_count, 200), fill_value, dtype)])
    tags = [("GDAL_NODATA", "s", 0, str(fill_value))] * is_declared
    tifffile.imwrite(tmp_path / "a.tif", image, extratags=tags)
    assert abs(read_image(tmp_path / "a.tif")[:200] - to_bgr(scene).astype(int)).max() <= 1


@pytest.mark.parametrize("scale", [1 / 255, 1])
def test_dark_float_photo_keeps_its_values(scale):
    image = np.random.default_rng(0).integers(0, 20, (20, 20, 3), np.uint8)
    assert np.array_equal(to_bgr(image * scale), image)


@pytest.mark.parametrize(
    ("subfile_type", "warning_count"), [(0, 1), (1, 0)], ids=["band", "overview"]
)
def test_unread_tiff_pages_in_a_dataset_are_reported(tmp_path, subfile_type, warning_count):
    write_file(tmp_path / "a.txt", "0 0.5 0.5 0.5 0.5")
    write_file(tmp_path / "classes.txt", "plot")
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(np.zeros((32, 32), np.uint8))
        file.write(np.zeros((32, 32), np.uint8), subfiletype=subfile_type)
    problems = inspect_dataset(tmp_path).problems
    assert sum("only the first is read" in str(problem) for problem in problems) == warning_count


@pytest.mark.parametrize(
    ("dtype", "fill_value"), [(np.uint16, 65535), (np.uint16, 60_000), (np.float32, -3e38)]
)
def test_undeclared_fill_value_does_not_affect_the_scene(dtype, fill_value):
    image = (29_000 + 1000 * make_thermal_scene()).astype(dtype)
    padded_image = np.pad(image, 30, constant_values=fill_value)
    assert abs(to_bgr(padded_image)[30:-30, 30:-30].astype(int) - to_bgr(image)).max() <= 1


def test_small_bright_object_keeps_its_detail():
    scene, ramp = make_thermal_scene(), np.linspace(0, 1, 900).reshape(30, 30)
    photo = np.uint8(np.dstack([60 * scene, 50 * scene, 40 * scene]))
    photo[:30, :30] = 255 * ramp[..., None]
    assert np.array_equal(to_bgr(photo * np.uint16(257)), photo)
    thermal_image = np.uint16(29_000 + 200 * scene)
    thermal_image[:30, :30] = 29_300 + 1000 * ramp
    result = to_bgr(thermal_image)
    assert np.ptp(result[:30, :30]) > 64 and np.ptp(result[30:]) > 64


@pytest.mark.parametrize("levels", [np.float32([0, 0.8, 0.9]), np.uint16([0, 1, 2])])
def test_mask_keeps_every_level(levels):
    assert len(np.unique(to_bgr(np.tile(levels.repeat(10), (30, 1))))) == 3
