"""The near-duplicate search: its recall, its false matches and its cost."""

import io
import time

import numpy as np
from PIL import Image

from sklt.datasets import load_image_folder
from sklt.inspection import near_duplicates

from .common import measure_cpu_seconds, print_row, track_peak_memory


def _iter_sets(bench):
    mnist = np.load(bench.data / "mnist.npz")
    yield "MNIST", mnist["X_train"], mnist["y_train"]
    yield "CIFAR-10-LT", *bench.load_cifar(10)[:2]
    yield "CIFAR-100-LT", *bench.load_cifar(100)[:2]
    yield "plankton_lt", *bench.load_plankton()[:2]
    for name in ("clothing_lt", "flowers_lt", "tiles", "steel_defects", "skin_lesions"):
        yield name, *load_image_folder(bench.data / name / "train", return_X_y=True)


def _encode_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75)
    return file.getvalue()


def _scale_image(image, factor):
    return image.resize([int(side * factor) for side in image.size])


def _add_spot(image):
    pixels, side = np.array(image), max(2, min(image.size) // 32)
    spot = pixels[image.height // 3 :, image.width // 3 :][:side, :side]
    spot[:] = np.clip(spot + (60.0 if spot.mean() < 128 else -60.0), 0, 255)
    return Image.fromarray(pixels)


_EDITS = {
    "JPEG 75": _encode_jpeg,
    "×2": lambda image: _scale_image(image, 2),
    "×½": lambda image: _scale_image(image, 0.5),
    "×½, JPEG 75": lambda image: _encode_jpeg(_scale_image(image, 0.5)),
    "mirror, JPEG 75": lambda image: _encode_jpeg(image.transpose(Image.FLIP_LEFT_RIGHT)),
    "90°, JPEG 75": lambda image: _encode_jpeg(image.transpose(Image.ROTATE_90)),
    "10% darker": lambda image: image.point(lambda value: round(0.9 * value)),
    "a spot": _add_spot,
}


def measure_merged_fraction(bench):
    """The fraction of each labelled training set that matches another image, and the time."""
    for name, X, y in _iter_sets(bench):
        start = time.process_time()
        ids = near_duplicates(X, y=y)
        elapsed, sizes = time.process_time() - start, np.bincount(ids)
        print_row(
            name,
            len(X),
            f"{np.mean(sizes[ids] > 1):.2%}",
            f"at most {sizes.max()}",
            f"{elapsed:.2f} s",
        )


def measure_edit_recall(bench):
    """Edits of 100 images, among 2,000 other small ones. The last two must not match."""
    print_row("", *_EDITS)
    for name, X, _ in _iter_sets(bench):
        is_array = np.ndim(X) > 1
        X = X[
            np.random.default_rng(bench.seeds[0]).permutation(len(X))[: 2100 if is_array else 100]
        ]
        items = [Image.fromarray(x.squeeze()) for x in X] if is_array else list(X)
        images = [item if is_array else Image.open(item).copy() for item in items[:100]]
        results = (near_duplicates([*items, *map(edit, images)]) for edit in _EDITS.values())
        print_row(name, *(f"{np.mean(ids[:100] == ids[-100:]):.0%}" for ids in results))


def measure_defect_contrast(bench):
    """Distinct ids among 10 images of 512 px that differ only in the position of a 6 px defect."""
    rng, contrasts = np.random.default_rng(bench.seeds[0]), (4, 8, 16)
    path = load_image_folder(bench.data / "skin_lesions" / "train").X[0]
    background = 0.8 * np.asarray(Image.open(path).convert("L").resize((512, 512)))
    print_row("", *(f"{contrast} grey levels" for contrast in contrasts))
    for noise in (0, 2):
        counts = []
        for contrast in contrasts:
            X = rng.normal(background, noise, (10, 512, 512))
            for image, (top, left) in zip(X, rng.integers(506, size=(10, 2))):
                image[top : top + 6, left : left + 6] += contrast
            counts.append(near_duplicates(X.round().clip(0, 255).astype(np.uint8)).max() + 1)
        print_row(f"sensor noise {noise}", *counts)


def measure_scaling(bench):
    """MNIST with its transposes as further classes, and noise, which is hardest for the tree."""
    _, digits, y = next(_iter_sets(bench))
    digits, y = digits.reshape(-1, 28, 28), np.concatenate([y, y + 10])
    noise = np.random.default_rng(0).integers(0, 256, (100_000, 32, 32, 3), np.uint8)
    for name, X in [("digits", np.concatenate([digits, digits.swapaxes(1, 2)])), ("noise", noise)]:
        with track_peak_memory() as memory:
            times = {
                n: measure_cpu_seconds(near_duplicates, X[:n], y=y[:n])
                for n in (25_000, 50_000, 100_000)
            }
        print_row(
            name, *(f"{n:,}: {t:.1f} s" for n, t in times.items()), f"{memory.megabytes:.0f} MB"
        )


PARTS = [measure_merged_fraction, measure_edit_recall, measure_defect_contrast, measure_scaling]
