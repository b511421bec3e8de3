"""The pixel range: estimated in `fit`, and checked in prediction."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._utils.params import check_number, is_auto

# The white levels of the standard encodings: floats, and 8, 10, 12, 14 and 16 bits.
_WHITE_LEVELS = (1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0)
# A value is an outlier if its gap to the others is this many times their range.
_OUTLIER_GAP = 4
# Fewer images than this may all be dark or bright by chance.
_MIN_SET_SIZE = 5
# How far a filter may take values below black and above white, as fractions of white.
_UNDERSHOOT, _OVERSHOOT = 0.15, 0.25
type Limits = tuple[float, float]


def check_pixel_range(pixel_range: Any) -> Limits | None:
    """Return the parameter `pixel_range` as two floats, or None for "auto"."""
    if is_auto(pixel_range):
        return None
    if not isinstance(pixel_range, tuple | list | np.ndarray) or np.shape(pixel_range) != (2,):
        raise ValueError(
            f"pixel_range must be 'auto' or (low, high), such as (0, 4095); got {pixel_range!r}."
        )
    low = check_number("pixel_range[0]", pixel_range[0])
    return float(low), float(check_number("pixel_range[1]", pixel_range[1], low, above=True))


@dataclass(frozen=True)
class PixelRange:
    """The values that map to 0 and to 1, and what distinguishes another range from this one."""

    low: float = 0.0
    high: float = 1.0
    #: The training pixels had an integer dtype.
    has_integer_dtype: bool = False
    #: They had integer values, in any dtype.
    has_integer_values: bool = False
    #: Outliers are clipped to these. With None, `limits` chooses.
    floor: float | None = None
    ceiling: float | None = None
    #: The highest white level that the training images clearly exceed, or 0.
    exceeded_white: float = 0.0
    #: The training images have clearly negative values.
    is_signed: bool = False

    @classmethod
    def estimate(cls, statistics: np.ndarray, dtype: np.dtype) -> Self:
        """Return the range of the training images, without outliers."""
        lows, highs = _compute_robust_extremes(statistics)
        minimum, maximum = float(np.nanmin(lows)), float(np.nanmax(highs))
        is_integral = not statistics["fractional"].any()
        margin = 0 if is_integral else _OVERSHOOT
        white = _find_white_level(maximum / (1 + margin))
        low, high, floor = minimum, (maximum if maximum > minimum else minimum + 1), None
        if white and minimum >= -margin * max(maximum, 0) and (is_integral or maximum > white / 8):
            low, high, floor = 0.0, white, (-_UNDERSHOOT * white if minimum >= 0 else None)
        # A property of the training images must hold for 99% of those that are not constant.
        peaks, troughs = highs[highs > lows], lows[highs > lows]
        exceeded = [w for w in _WHITE_LEVELS if _is_almost_all_true(peaks > max(2 * w, 16))]
        return cls(
            low,
            high,
            dtype.kind in "biu",
            is_integral,
            floor=min(low, minimum) if statistics["low"].min() < minimum else floor,
            ceiling=high + (high - low) / 4 if statistics["high"].max() > maximum else None,
            exceeded_white=max(exceeded, default=0.0),
            is_signed=low < 0 and _is_almost_all_true(troughs < (low - high) / 10),
        )

    @classmethod
    def from_white_level(cls, white: float) -> Self:
        """Return the range of integer pixels that are assumed to span 0 to `white`."""
        exceeded = max(level for level in _WHITE_LEVELS if level < white)
        return cls(0.0, white, True, True, floor=-_UNDERSHOOT * white, exceeded_white=exceeded)

    def override_limits(self, low: float, high: float) -> Self:
        """Return the range for an explicit `pixel_range`, which only 0–1 floats can contradict."""
        exceeded = min(self.exceeded_white, 1.0)
        bounds: dict[str, Any] = {"low": low, "floor": low, "high": high, "ceiling": high}
        return replace(self, **bounds, exceeded_white=exceeded, is_signed=False)

    @property
    def is_explicit(self) -> bool:
        # An estimated ceiling leaves headroom above `high`.
        return self.ceiling == self.high

    @property
    def is_standard_encoding(self) -> bool:
        return self.low == 0 and self.high in _WHITE_LEVELS

    @property
    def _accepted_limits(self) -> Limits:
        # The tolerance is wider where the range was measured, or the bit depth inferred.
        below, above = (0.5, 1.0) if self.low == 0 and self.high in (1, 255) else (4.0, 4.0)
        span = self.high - self.low
        minimum = self.low - below * span
        if self.floor is not None and self.is_standard_encoding:
            minimum = min(self.floor, -_UNDERSHOOT * span)
        return minimum, self.high + above * span

    @property
    def limits(self) -> Limits:
        """The values that pixels are clipped to, before they are resized."""
        minimum, maximum = self._accepted_limits
        return (
            minimum if self.floor is None else self.floor,
            maximum if self.ceiling is None else self.ceiling,
        )

    def find_out_of_range_images(self, statistics: np.ndarray) -> np.ndarray:
        """Return a mask of the images that are far outside the range, outliers aside."""
        minimum, maximum = self._accepted_limits
        # In an image of one or two values, a far value is an outlier only if fit had outliers.
        return np.where(
            np.isnan(statistics["inner_low"]),
            ((statistics["low"] < minimum) & (self.floor is None or self.floor < self.low))
            | ((statistics["high"] > maximum) & (self.ceiling is None)),
            (statistics["inner_low"] < minimum) | (statistics["inner_high"] > maximum),
        )

    def find_fractional_images(self, statistics: np.ndarray) -> np.ndarray:
        """Return a mask of the images with fractional values where integers are expected."""
        is_strict = self.has_integer_dtype and not self.is_explicit
        applies = self.has_integer_values and (is_strict or self.high >= 255)
        return applies & (statistics["fractional"] > 0) & (is_strict | (statistics["high"] <= 1))

    def is_atypical(self, statistics: np.ndarray) -> bool:
        """Return whether no image resembles a training image in its extremes."""
        low, high, white = statistics["low"], statistics["high"], self.exceeded_white
        is_dark = (low >= -white / 4) & (high <= (1 + _OVERSHOOT) * white) & (white > 0)
        has_bit_depth = self.is_standard_encoding and not self.is_explicit
        is_bright = (statistics["inner_high"] > 2 * self.high) & has_bit_depth
        return bool((is_dark | is_bright | ((low >= 0) & self.is_signed)).all())

    def is_other_encoding(self, statistics: np.ndarray, is_converted: bool) -> bool:
        """Return whether a whole input is in another encoding, and not only dark.

        `is_converted` means 16-bit files, for a model that was fitted on fewer bits.
        """
        if not len(statistics) or not self.is_atypical(statistics):
            return False
        maximum, is_large_set = statistics["high"].max(), len(statistics) >= _MIN_SET_SIZE
        white = _find_white_level(maximum / (1 + _OVERSHOOT))
        if not white or white > self.exceeded_white:
            return is_large_set
        if white == 1:
            return maximum > 1 / 8 and bool(statistics["fractional"].any())
        if is_converted:
            return maximum > 128 and (is_large_set or white <= 4095)
        # Dark images seldom peak just under the white level of fewer bits.
        return is_large_set and 0.85 * white < maximum <= white


def _find_white_level(maximum: float) -> float | None:
    return next((white for white in _WHITE_LEVELS if maximum <= white), None)


def _is_almost_all_true(mask: np.ndarray) -> bool:
    return bool(mask.any() and (~mask).sum() <= np.ceil((len(mask) - 1) / 100))


def _compute_robust_extremes(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's extremes, with outliers replaced by its inner extremes."""
    low, high = statistics["low"], statistics["high"]
    inner = np.array([statistics["inner_low"], statistics["inner_high"]])
    # Values within 0–1, or integers within 0–255, are never outliers.
    is_standard = low.min() >= 0 and high.max() <= (1 if statistics["fractional"].any() else 255)
    if is_standard or np.isnan(inner).all():
        return low, high
    inner[:, _find_outlier_images(*inner)] = np.nan
    minimum, maximum, extremes = np.nanmin(inner), np.nanmax(inner), np.unique([low, high])
    # Widen the range to include nearby extremes, until a large gap is reached.
    while True:
        gap = _OUTLIER_GAP * (maximum - minimum)
        near = extremes[(extremes >= minimum - gap) & (extremes <= maximum + gap)]
        widened = near.min(initial=minimum), near.max(initial=maximum)
        if widened == (minimum, maximum):
            break
        minimum, maximum = widened
    # Far values that differ from image to image, such as the peaks of stars, are data.
    if maximum == minimum or len(extremes) - len(near) > max(8, len(statistics) / 10):
        return low, high
    lows, highs = np.where(np.isin([low, high], near), [low, high], inner)
    return lows, highs


def _find_outlier_images(inner_low: np.ndarray, inner_high: np.ndarray) -> np.ndarray:
    """Return a mask of the few images that consist of outliers, such as no-data values."""
    minimum = np.nanquantile(inner_low, 0.05, method="higher")
    maximum = np.nanquantile(inner_high, 0.95, method="lower")
    threshold = 100 * max(abs(minimum), abs(maximum))
    # A rare class may be far brighter than the rest, unless the rest spans 0–1.
    return (inner_low < -threshold) | ((inner_high > threshold) & (0.25 < maximum <= 1.25))
