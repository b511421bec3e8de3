"""Files that Pillow alone would decode incorrectly, and unsupported inputs."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sklt.datasets import check_images
from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import write_class_directories
from ..helpers.estimators import have_same_probabilities, make_linear_classifier

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (12, 1))


def decode_first_channel(item):
    return 255 * ImageFlattener().fit_transform([item]).reshape(*RAMP.shape, -1)[..., 0]


def encode_image(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="image"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write_content


@pytest.mark.parametrize(("foreground", "expected"), [(255, RAMP), (0, 255 - RAMP)])
def test_alpha_compositing_keeps_white_and_black_foregrounds(write_file, foreground, expected):
    drawing = np.dstack([np.full_like(RAMP, foreground)] * 3 + [RAMP])
    np.testing.assert_allclose(
        decode_first_channel(write_file(encode_image(drawing, "PNG"))), expected, atol=1
    )


def test_fully_transparent_image_is_rejected(write_file):
    hidden = np.dstack([RAMP] * 3 + [0 * RAMP])
    assert "loader=" in check_images([write_file(encode_image(hidden, "PNG"))])[1][0]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiff_stack_is_rejected_and_pyramid_is_decoded(write_file, dtype):
    full = Image.fromarray(RAMP.astype(dtype))
    small = Image.fromarray(RAMP[::2, ::2].astype(dtype))
    stack = write_file(encode_image(full, "TIFF", save_all=True, append_images=[full]))
    with Image.open(stack) as opened:
        assert all("loader=" in reason for reason in check_images([stack, opened])[1])
    for first, second in [(full, small), (small, full)]:
        pyramid = encode_image(first, "TIFF", save_all=True, append_images=[second])
        np.testing.assert_allclose(decode_first_channel(write_file(pyramid)), RAMP, atol=0.01)


def encode_colour_png(values):
    def make_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    lines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(make_chunk, chunks))


def encode_colour_ppm(values):
    return b"P6 16 12 65535\n" + values.repeat(3).astype(">u2").tobytes()


@pytest.mark.parametrize("encode", [encode_colour_png, encode_colour_ppm])
def test_12_bit_colour_is_rejected_and_16_bit_colour_is_decoded(write_file, encode):
    values = RAMP.astype(np.uint16)
    with pytest.raises(ValueError, match="twelve.*loader="):
        decode_first_channel(write_file(encode(values * 16), "twelve"))
    np.testing.assert_allclose(
        decode_first_channel(write_file(encode(values * 257))), RAMP, atol=0.01
    )


def test_16_bit_white_is_zero_tiff_has_correct_polarity(write_file):
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    content = encode_image((255 - RAMP).astype(np.uint16) * 257, "TIFF")
    assert content.count(black_is_zero) == 1
    path = write_file(content.replace(black_is_zero, white_is_zero))
    np.testing.assert_allclose(decode_first_channel(path), RAMP, atol=0.01)


def make_exif_block(*entries):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_is_ignored(write_file, tmp_path, format):
    expected = decode_first_channel(write_file(encode_image(RAMP, format)))
    as_text = struct.pack("<HHI4s", 274, 2, 2, b"6")
    for block in (make_exif_block(as_text), b"Exif\0\0no TIFF here"):
        path = write_file(encode_image(RAMP, format, exif=block))
        np.testing.assert_array_equal(decode_first_channel(path), expected)
        loaded = Image.open(path).copy()
        assert ImageFlattener(memory=tmp_path / "cache").fit_transform([loaded]).any()


def test_orientation_is_applied_despite_mistyped_exif_tag(write_file):
    upside_down, mistyped = (
        struct.pack("<HHII", 274, 3, 1, 3),
        struct.pack("<HHI4s", 282, 2, 2, b"x"),
    )
    path = write_file(encode_image(RAMP, "PNG", exif=make_exif_block(upside_down, mistyped)))
    np.testing.assert_allclose(decode_first_channel(path), RAMP[:, ::-1], atol=0.01)


def test_oversized_icc_profile_error_names_file(write_file):
    with pytest.raises(ValueError, match="big.png.*colour profile.*save it without"):
        decode_first_channel(
            write_file(encode_image(RAMP, "PNG", icc_profile=bytes(2**21)), "big.png")
        )


CONTAINERS = {
    "bytes": list,
    "Series": pd.Series,
    "array": np.array,
    "files": lambda contents: [io.BytesIO(content) for content in contents],
    "opened": lambda contents: [Image.open(io.BytesIO(content)) for content in contents],
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_bytes_and_binary_files_equal_paths(tmp_path, train, container):
    paths = write_class_directories(tmp_path, *train)
    X = CONTAINERS[container]([Path(path).read_bytes() for path in paths])
    params = {"max_epochs": 2, "validation_fraction": 0.2}
    clf = make_linear_classifier(memory=tmp_path, **params).fit(X, train[1])
    assert have_same_probabilities(
        clf, make_linear_classifier(**params).fit(paths, train[1]), X, 1e-6
    )


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("photos/*.jpg", "glob"),
        (["photos/*.jpg"] * 2, "glob"),
        (pd.DataFrame({"file": ["a.jpg"] * 900, "label": 1}), "2 columns.*'file'"),
        ([["a.jpg", "cat"]] * 900, "2 columns"),
        ([("a.jpg", 1)] * 900, "2 columns"),
        (["QUJD" * 20_000] * 900, "row 0"),
        ([bytes(70_000)] * 900, "row 0.*corrupt"),
        ([{"data": bytes(70_000)}] * 2, "dict"),
        ([io.StringIO("text")] * 2, "'rb'"),
    ],
    ids=range(9),
)
def test_invalid_input_raises_short_error(X, message):
    with pytest.raises(ValueError, match=message) as error:
        make_linear_classifier().fit(X, np.arange(len(X)) % 2)
    assert len(str(error.value)) < 1000


def test_missing_plugin_error_mentions_worker_processes(write_file):
    assert "each worker" in check_images([write_file(b"\0\0\0\x18ftypheic", "a.HEIC")])[1][0]


def test_signed_16_bit_fits_error_mentions_loader():
    cards = {"SIMPLE": "T", "BITPIX": 16, "NAXIS": 2, "NAXIS1": 4, "NAXIS2": 4}
    header = "".join(f"{key:<8}= {value:>20}".ljust(80) for key, value in cards.items()) + "END"
    data = np.arange(-8, 8).astype(">i2").tobytes()
    readable, reasons = check_images([header.ljust(2880).encode() + data.ljust(2880, b"\0")])
    assert not readable[0] and "FITS" in reasons[0] and "loader=" in reasons[0]


def test_48_megapixel_avif_is_decoded_or_error_states_limit():
    readable, reasons = check_images([Path(__file__).parents[1] / "images" / "gray_8000x6000.avif"])
    assert readable[0] or "limit of 35,651,584 pixels" in reasons[0]
