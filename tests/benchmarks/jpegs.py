"""Generated JPEG files that take as long to decode as photos."""

import multiprocessing
from functools import cache, partial

import joblib
import numpy as np
from PIL import Image, ImageChops, ImageDraw

CLASS_COUNT = 10
_TEXTURE_SIDE = 1024


@cache
def _create_texture():
    """Return noise with the 1/f spectrum of natural images."""
    frequencies = np.hypot(*np.meshgrid(*[np.fft.fftfreq(_TEXTURE_SIDE)] * 2))
    noise = np.random.default_rng(0).normal(size=frequencies.shape)
    texture = np.fft.ifft2(np.fft.fft2(noise) / np.maximum(frequencies, 0.01)).real
    pixels = (128 + 18 * texture / texture.std()).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB")


def _write_jpeg(directory, size, index, label):
    """Write a random colour field with textured polygons, whose vertex count is the class's."""
    rng = np.random.default_rng(index)
    field = rng.integers(30, 226, (6, 8, 1)) + rng.integers(-30, 31, (6, 8, 3))
    image = Image.fromarray(field.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(image)
    for _ in range(8):
        circle = (*(rng.random(2) * size).tolist(), rng.uniform(0.05, 0.2) * size[1])
        colour = tuple(rng.integers(256, size=3).tolist())
        draw.regular_polygon(circle, 3 + label, rng.uniform(0, 360), colour)
    left, top = rng.integers(_TEXTURE_SIDE - np.array(size)).tolist()
    texture = _create_texture().crop((left, top, left + size[0], top + size[1]))
    path = directory / f"{index}.jpg"
    ImageChops.add(image, texture, offset=-128).save(path, quality=90)
    return str(path)


def write_jpegs(directory, image_count, size=(500, 375)):
    """Return the paths of new files, and their labels, which have an imbalance factor of 10."""
    weights = np.geomspace(10, 1, CLASS_COUNT)
    y = np.searchsorted(weights.cumsum() / weights.sum(), np.arange(image_count) / image_count)
    y = np.random.default_rng(0).permutation(y)
    _create_texture()
    with multiprocessing.get_context("fork").Pool(joblib.cpu_count()) as pool:
        return pool.starmap(partial(_write_jpeg, directory, size), enumerate(y.tolist())), y
