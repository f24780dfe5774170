"""Image I/O. Pillow creates the inputs and reads the outputs, independently of OpenCV."""

import json
import shutil
import struct
import subprocess

import cv2
import numpy as np
import pytest
from helpers.runner import make_offset_derainer
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.image_reader import read_rgb
from edge_derain.runtime.pipeline.image_job import ImageJob
from edge_derain.runtime.pipeline.inputs import is_video
from edge_derain.runtime.pipeline.output_options import (
    HEAT_MAP_MAX_SIGMA,
    OutputOptions,
    render_heat_map,
)

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LONG_PROFILE = SRGB + bytes(range(256)) * 300 + b"odd"  # JPEG needs two segments for it
METADATA_FORMATS = ["jpg", "png", "tif", "webp"]
OFFSET = (3, -2, 5)
SAVE_OPTIONS = {"lossless": True, "exact": True, "subsampling": 0}


def make_scene(height=24, width=40):
    """Return a gradient that JPEG preserves and that any rotation or channel swap changes."""
    rows, columns = np.mgrid[:height, :width]
    return np.dstack([20 + 5 * columns, 30 + 4 * rows, 220 - rows - columns]).astype(np.uint8)


def make_ramp(dtype=np.uint8):
    return np.linspace(0, np.iinfo(dtype).max, 24 * 40).astype(dtype).reshape(24, 40)


def compute_max_difference(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


@pytest.fixture
def save_image(tmp_path):
    def save(image, suffix, **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / f"in.{suffix}", **SAVE_OPTIONS, **options)
        return tmp_path / f"in.{suffix}"

    return save


def derain_image(source, suffix=None, change=(0, 0, 0), **output_options):
    output_path = source.with_name(f"out.{suffix}" if suffix else f"out{source.suffix}")
    job = ImageJob(source, output_path, OutputOptions(**output_options))
    job.write(make_offset_derainer(change)(job.to_rgb()))
    return output_path


@pytest.mark.parametrize("suffix", [*METADATA_FORMATS, "bmp", "ppm"])
def test_image_job_applies_residual_per_channel(save_image, suffix):
    source = save_image(make_scene(), suffix)
    expected = np.asarray(Image.open(source)) + np.array(OFFSET)
    result = Image.open(derain_image(source, change=OFFSET))
    assert compute_max_difference(result, expected) <= (4 if suffix == "jpg" else 0)


@pytest.mark.parametrize("suffix", METADATA_FORMATS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_job_applies_exif_orientation(save_image, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    tagged = Image.fromarray(make_scene())
    tagged.info["exif"] = exif.tobytes()
    source = save_image(
        make_scene(), suffix, exif=exif, **{"quality": 98} if suffix == "jpg" else {}
    )
    result = ImageOps.exif_transpose(Image.open(derain_image(source, "png")))
    assert compute_max_difference(result, ImageOps.exif_transpose(tagged)) <= (
        4 if suffix == "jpg" else 0
    )
    assert compute_max_difference(result, read_rgb(source)) == 0


def test_read_rgb_ignores_invalid_exif(save_image):
    assert read_rgb(save_image(make_scene(), "jpg", exif=b"Exif\0\0MM\0*\xff\xff")).shape == (
        24,
        40,
        3,
    )


@pytest.mark.parametrize(
    ("mode", "suffix", "result_mode"),
    [
        ("1", "png", "L"),
        ("L", "png", "L"),
        ("L", "jpg", "L"),
        ("L", "tif", "L"),
        ("P", "png", "RGB"),
        ("P", "bmp", "RGB"),
        ("P", "tif", "RGB"),
        ("CMYK", "jpg", "RGB"),
        ("CMYK", "tif", "RGB"),
    ],
)
def test_image_job_converts_other_colour_modes(save_image, mode, suffix, result_mode):
    source = save_image(Image.fromarray(make_scene()).convert(mode), suffix)
    result = Image.open(derain_image(source, "png"))
    assert result.mode == result_mode
    assert compute_max_difference(result, Image.open(source).convert(result_mode)) <= 2


@pytest.mark.parametrize("written", ["png", "tif", "webp"])
@pytest.mark.parametrize("read", ["png", "tif", "webp"])
def test_image_job_preserves_straight_alpha(save_image, read, written):
    source = save_image(np.dstack([make_scene(), make_ramp()]), read, icc_profile=SRGB)
    result = np.asarray(Image.open(derain_image(source, written, OFFSET)))
    assert compute_max_difference(result[..., 3], make_ramp()) == 0
    visible = make_ramp() > 0
    assert (
        compute_max_difference(result[visible, :3], make_scene()[visible] + np.array(OFFSET)) == 0
    )


def test_bmp_writer_declares_alpha(save_image):
    pixels = np.dstack([make_scene(), make_ramp()])
    written = derain_image(save_image(pixels, "png"), "bmp")
    assert compute_max_difference(Image.open(written), pixels) == 0
    assert compute_max_difference(Image.open(derain_image(written, "png")), pixels) == 0


def test_bmp_reader_does_not_treat_padding_as_alpha(tmp_path):
    pixels = np.dstack([make_scene()[::-1, :, ::-1], 0 * make_ramp()]).tobytes()
    header = struct.pack("<2sI4xI3I2HI20x", b"BM", 66 + len(pixels), 66, 40, 40, 24, 1, 32, 3)
    source = tmp_path / "in.bmp"
    source.write_bytes(header + struct.pack("<3I", 0xFF0000, 0xFF00, 0xFF) + pixels)
    assert compute_max_difference(Image.open(source), make_scene()) == 0
    assert compute_max_difference(Image.open(derain_image(source, "png")), make_scene()) == 0


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB"])
def test_image_job_preserves_png_transparency_variants(save_image, mode):
    image = Image.fromarray(
        np.dstack([make_scene(), make_ramp()]) if mode == "LA" else make_scene()
    )
    image = image.convert(mode)
    key = {} if mode == "LA" else {"transparency": image.getpixel((5, 5))}
    source = save_image(image, "png", **key)
    expected = np.asarray(Image.open(source).convert("RGBA"))
    assert expected[..., 3].min() == 0
    assert compute_max_difference(Image.open(derain_image(source)), expected) == 0


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_image_job_preserves_low_byte_of_16_bit_pixels(tmp_path, suffix, channels):
    pixels_16_bit = np.random.default_rng(0).integers(
        65536, size=(70, 9, channels), dtype=np.uint16
    )
    source = tmp_path / f"in.{suffix}"
    cv2.imwrite(str(source), pixels_16_bit)  # Pillow has no 16-bit colour
    result = cv2.imread(str(derain_image(source, change=(-2, -2, -2))), cv2.IMREAD_UNCHANGED)
    result = result.reshape(pixels_16_bit.shape)
    assert np.array_equal(result[..., 3:], pixels_16_bit[..., 3:])
    change = result[..., :3].astype(int) - pixels_16_bit[..., :3]
    assert set(change[pixels_16_bit[..., :3] > 2 * 257]) == {-2 * 257}
    assert change.max() <= 0  # black does not wrap round to white


@pytest.mark.parametrize("written", METADATA_FORMATS)
@pytest.mark.parametrize("read", METADATA_FORMATS)
def test_image_job_preserves_icc_profile_across_formats(save_image, read, written):
    source = save_image(make_scene(), read, icc_profile=LONG_PROFILE)
    result = Image.open(derain_image(source, written))
    assert result.info["icc_profile"] == LONG_PROFILE
    assert compute_max_difference(result, Image.open(source)) <= 4


def test_image_job_preserves_png_gamma_and_text(save_image):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    chunks.add_text("Author", "Zoë")
    result = Image.open(derain_image(save_image(make_scene(), "png", pnginfo=chunks)))
    assert result.info["gamma"] == 1 and result.info["Author"] == "Zoë"
    assert compute_max_difference(result, make_scene()) == 0


def make_grey_cmyk_profile():
    """Return an ICC profile in which no ink is white, and each full ink is neutral black."""
    ramp, lab_grid = bytes(range(256)), bytes([255, 128, 128] + [0, 128, 128] * 15)
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel())
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + lab_grid + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_profile_is_applied(save_image, suffix, caplog):
    cyan = Image.new("CMYK", (32, 24), (128, 0, 0, 0))
    result = Image.open(
        derain_image(save_image(cyan, suffix, icc_profile=make_grey_cmyk_profile()))
    )
    assert np.abs(np.asarray(result, int) - 119).max() <= 3  # 50% lightness in sRGB
    assert "icc_profile" not in result.info and not caplog.records


def test_image_writer_drops_unusable_cmyk_profile(save_image):
    profile = SRGB[:16] + b"CMYK" + SRGB[20:]
    source = save_image(Image.fromarray(make_scene()).convert("CMYK"), "jpg", icc_profile=profile)
    assert "icc_profile" not in Image.open(derain_image(source)).info


@pytest.mark.parametrize(
    ("pixels", "options", "suffix", "lost"),
    [
        (make_ramp(np.uint16), {}, "jpg", "16 bits"),
        (np.dstack([make_scene(), make_ramp()]), {}, "jpg", "transparency"),
        (make_scene(), {"icc_profile": SRGB}, "bmp", "colour profile"),
        (np.zeros((1, 17000), np.uint8), {}, "webp", "17000x1"),
    ],
)
def test_image_job_rejects_format_that_would_lose_data(save_image, pixels, options, suffix, lost):
    source = save_image(pixels, "png", **options)
    with pytest.raises(DerainError, match=lost):
        derain_image(source, suffix)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("mode", ["F", "I"])
def test_read_rgb_rejects_32_bit_tiff(save_image, mode):
    with pytest.raises(DerainError, match="Save it as a PNG"):
        read_rgb(save_image(Image.fromarray(make_scene()).convert(mode), "tif"))


@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
def test_image_job_rejects_multi_page_images(save_image, suffix):
    pages = [Image.fromarray(make_scene() + level) for level in (5, 10)]
    with pytest.raises(DerainError, match="has 3 pages"):
        derain_image(save_image(make_scene(), suffix, save_all=True, append_images=pages))


def test_read_rgb_ignores_mpo_preview(save_image):
    source = save_image(
        make_scene(), "mpo", save_all=True, append_images=[Image.fromarray(make_scene(8, 8))]
    )
    assert read_rgb(source).shape == (24, 40, 3) and is_video(source) is False


TAGS = {
    "EXIF:DateTimeOriginal": "2026:05:01 06:30:00",
    "EXIF:Make": "Acme",
    "EXIF:LensModel": "Wide",
    "EXIF:ExposureCompensation": -0.5,
    "EXIF:Copyright": "© Zoë",
    "EXIF:GPSLatitude": 52.5,
    "XMP:Title": "Regen über dem Hof",
}


def run_exiftool(path, *arguments):
    if not shutil.which("exiftool"):
        pytest.skip("needs exiftool")
    return subprocess.check_output(["exiftool", "-q", "-n", *arguments, path])


def read_tags(*paths):
    return json.loads(run_exiftool(paths[-1], "-G", "-json", *paths[:-1]))


@pytest.mark.parametrize("read", METADATA_FORMATS)
def test_image_job_preserves_metadata_and_resets_orientation(save_image, read):
    source = save_image(make_scene(), read, dpi=(300, 300))
    dpi = {"EXIF:XResolution": 300, "EXIF:YResolution": 300, "EXIF:ResolutionUnit": 2}
    input_tags = {**TAGS, **dpi, "EXIF:Orientation": 6, "XMP:Orientation": 6}
    run_exiftool(source, *(f"-{key}={value}" for key, value in input_tags.items()))
    results = [derain_image(source, written) for written in METADATA_FORMATS]
    for path, actual_tags in zip(results, read_tags(*results)):
        assert {key: actual_tags.get(key) for key in TAGS} == TAGS, path
        assert actual_tags.get("EXIF:Orientation", 1) == actual_tags["XMP:Orientation"] == 1
        assert Image.open(path).size == (24, 40)
        dots = Image.open(path).info.get("dpi") or [actual_tags["EXIF:XResolution"]]
        assert float(dots[0]) == pytest.approx(300, abs=0.1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_image_job_preserves_metadata_of_16_bit_images(tmp_path, suffix):
    source, pixels_16_bit = tmp_path / f"in.{suffix}", make_scene().astype(np.uint16) * 256
    cv2.imwrite(str(source), pixels_16_bit)
    run_exiftool(source, "-EXIF:Orientation=6", *(f"-{key}={value}" for key, value in TAGS.items()))
    (actual_tags,) = read_tags(output_path := derain_image(source))
    assert {key: actual_tags.get(key) for key in TAGS} == TAGS
    assert np.array_equal(
        cv2.imread(str(output_path), cv2.IMREAD_UNCHANGED), np.rot90(pixels_16_bit, -1)
    )


def test_image_job_removes_thumbnail_and_strip_metadata_keeps_only_profile(save_image, tmp_path):
    source = save_image(make_scene(), "jpg", icc_profile=SRGB, dpi=(300, 300))
    run_exiftool(source, f"-ThumbnailImage<={source}", "-EXIF:Make=Acme", "-XMP:Title=Acme")
    before, after = read_tags(source, derain_image(source))
    assert "EXIF:ThumbnailImage" in before and "EXIF:ThumbnailImage" not in after
    output_path = tmp_path / "bare.jpg"
    job = ImageJob(source, output_path, OutputOptions(strip_metadata=True))
    job.write(make_offset_derainer(0)(job.to_rgb()))
    assert b"Acme" not in output_path.read_bytes() and "dpi" not in Image.open(output_path).info
    assert Image.open(output_path).info["icc_profile"] == SRGB


def test_read_rgb_rejects_10_bit_ppm(tmp_path):
    (tmp_path / "in.ppm").write_bytes(b"P6\n# white\n1 1\n1023\n" + b"\x03\xff" * 3)
    with pytest.raises(DerainError, match="fewer than 16 bits"):
        read_rgb(tmp_path / "in.ppm")


@pytest.mark.parametrize("suffix", [*METADATA_FORMATS, "bmp", "ppm"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.3, 0.9])
def test_read_rgb_rejects_truncated_files(save_image, suffix, fraction):
    source = save_image(
        np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8), suffix
    )
    source.write_bytes(source.read_bytes()[: int(fraction * source.stat().st_size)])
    with pytest.raises(DerainError, match="corrupt"):
        read_rgb(source)


@pytest.mark.parametrize("suffix", METADATA_FORMATS)
def test_image_job_succeeds_or_raises_derain_error_after_bit_flip(save_image, suffix):
    source = save_image(make_scene(8, 8), suffix, icc_profile=SRGB[:132], exif=Image.Exif())
    intact, rng, rejected_count = source.read_bytes(), np.random.default_rng(0), 0
    for position in rng.integers(len(intact), size=100):
        source.write_bytes(
            intact[:position] + bytes([intact[position] ^ 4]) + intact[position + 1 :]
        )
        try:
            derain_image(source, "png")
        except DerainError:
            rejected_count += 1
    assert rejected_count


def test_read_rgb_detects_format_by_content(save_image):
    source = save_image(make_scene(), "png")
    assert (
        compute_max_difference(read_rgb(source.rename(source.with_suffix(".jpg"))), make_scene())
        == 0
    )


def test_image_job_writes_sigma_array_and_fixed_scale_heat_map(save_image):
    output_path = derain_image(save_image(make_scene(), "png"), uncertainty=True)
    sigma = np.load(f"{output_path}.sigma.npy")
    assert sigma.dtype == np.float32 and np.allclose(sigma, make_scene()[..., 0] / 10)
    heat = np.asarray(Image.open(f"{output_path}.sigma.png"))
    assert compute_max_difference(heat[:, :5], render_heat_map(sigma[:, :5])) == 0
    cold, half, hot, hotter = render_heat_map(HEAT_MAP_MAX_SIGMA * np.float32([[0, 0.5, 1, 9]]))[
        0
    ].tolist()
    assert sum(cold) < sum(half) < sum(hot) and hot == hotter and half[0] > half[2]


def test_side_by_side_contains_input_result_and_heat_map(save_image):
    output_path = derain_image(
        save_image(make_scene(), "png"), change=OFFSET, side_by_side=True, uncertainty=True
    )
    panels = make_scene(), make_scene() + np.array(OFFSET), Image.open(f"{output_path}.sigma.png")
    assert compute_max_difference(Image.open(output_path), np.hstack(panels)) == 0
