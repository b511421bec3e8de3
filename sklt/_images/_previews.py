"""Reduced images and file names, for plots and reports."""

import io
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._utils.params import to_host
from .._utils.rows import take_rows
from ._format import InputFormat
from ._image_loader import ImageLoader
from ._items import get_path
from ._source import ImageSource

_PREVIEW_SIDE = 192


def get_file_name(X: Any, row: int) -> str | None:
    """Return the name of the file behind a path, a cell, an opened image or an open file."""
    taken = take_rows(X, np.array([row]))
    item = taken[0] if isinstance(taken, list) else np.asarray(to_host(taken)).flat[0]
    return os.path.basename(get_path(item) or get_path(getattr(item, "name", None))) or None


def load_previews(source: ImageSource, format: InputFormat | None = None) -> torch.Tensor:
    """Return reduced images, in a model's `format`, or else padded and in their own range."""
    scale = min(1, _PREVIEW_SIDE / max(source.shape[1:]))
    height, width = (max(1, round(side * scale)) for side in source.shape[1:])
    if format is None:
        loader = ImageLoader.from_training_source(source, (height, width), resize="pad")
    else:
        loader = ImageLoader(source, replace(format, size=(height, width)))
    return next(loader.iter_batches([np.arange(len(source))]))


def select_visible_channels(image: torch.Tensor) -> np.ndarray:
    """Return a C×H×W image in 0–1 as H×W×3 from its first three channels, or else as H×W."""
    return (image[:3].permute(1, 2, 0) if len(image) >= 3 else image[0]).clamp(0, 1).numpy()


def encode_jpeg(image: torch.Tensor) -> bytes:
    pixels, file = np.rint(255 * select_visible_channels(image)).astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()
