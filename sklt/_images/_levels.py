"""Statistics of each image's pixel values, from which the pixel range is estimated."""

import numpy as np

#: `low` and `high` are an image's extremes. `inner_low` and `inner_high` exclude those two
#: values and the outer 1% of the pixels, and so any no-data value or hot pixel; they are NaN
#: if no pixel remains. `fractional` is 1 if the image has non-integer values.
STATISTICS = np.dtype(
    [(name, "f8") for name in ("low", "high", "inner_low", "inner_high", "fractional")]
)
NOT_FINITE = "NaN or infinite values, or ones too large for float32"
_SAMPLE_SIZE = 512


def check_finite_pixels(pixels: np.ndarray) -> None:
    if pixels.dtype.kind == "f" and not max(-pixels.min(), pixels.max()) <= np.finfo("f4").max:
        raise ValueError(f"it contains {NOT_FINITE}; apply numpy.nan_to_num in a loader=")


def compute_statistics(images: np.ndarray) -> np.ndarray:
    """Return the `STATISTICS` of each of N images."""
    flat, statistics = images.reshape(len(images), -1), np.zeros(len(images), STATISTICS)
    low, high = flat.min(1, keepdims=True), flat.max(1, keepdims=True)
    statistics["low"], statistics["high"] = low[:, 0], high[:, 0]
    # Steps of the golden ratio cover all rows, columns and channels evenly.
    indices = (np.arange(_SAMPLE_SIZE) * 0.6180339887 % 1 * flat.shape[1]).astype(int)
    sample = flat if flat.shape[1] <= _SAMPLE_SIZE else flat[:, indices]
    inner = (sample > low) & (sample < high)
    with np.errstate(over="ignore", invalid="ignore"):
        ordered = np.sort(np.where(inner, sample.astype(np.float32), np.float32("nan")), axis=1)
        if images.dtype.kind == "f":
            # The tolerance allows for the rounding error of 0–1 floats that were scaled up.
            values = np.hstack([sample, high])
            statistics["fractional"] = (np.abs(values - np.rint(values)) > 1e-2).any(1)
    rows, counts = np.arange(len(flat)), inner.sum(1)
    statistics["inner_low"] = ordered[rows, counts // 100]
    statistics["inner_high"] = ordered[rows, counts - 1 - counts // 100]
    return statistics
