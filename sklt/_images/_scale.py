"""Reading a source in a model's pixel range, with an error for values in another range."""

import numpy as np

from .._cache import Cache
from ._format import InputFormat
from ._levels import STATISTICS
from ._range import Limits, PixelRange
from ._source import ImageSource

_RANGE_16_BIT = PixelRange.from_white_level(65535.0)


class ScaledReader:
    """Reads pixels in the units of `format.get_black_and_white`, with outliers clipped."""

    def __init__(self, source: ImageSource, format: InputFormat, cache: Cache | None) -> None:
        self.source, self.format, self._cache = source, format, cache
        #: Of the rows that have been read.
        self.statistics = np.zeros(len(source), STATISTICS)
        #: The range was estimated from this source, so it needs no check.
        self.is_training_set = False
        self._is_encoding_checked = False

    def read_unscaled_images(self, rows: np.ndarray, limits: Limits | None = None) -> np.ndarray:
        """Return the images in their stored values, and record their statistics."""
        images = self.source.read_images(rows, self.format.resizer, self._cache, limits)
        if not self.is_training_set:
            statistics = self.statistics[rows] = self.source.get_statistics(rows, self._cache)
            self.source.check_finite(rows, np.maximum(-statistics["low"], statistics["high"]))
        return images

    def read_scaled_images(self, rows: np.ndarray) -> np.ndarray:
        source, format, pixel_range = self.source, self.format, self.format.range
        if format.skips_range_check(source.dtype):
            return source.read_images(rows, format.resizer, self._cache)
        whites = self.get_conversion_whites(rows)
        # An explicit range may clip every image, which must not cost a second decode.
        clips_all = pixel_range.is_explicit and not whites.any()
        images = self.read_unscaled_images(rows, pixel_range.limits if clips_all else None)
        if not self.is_training_set:
            self._check_range(rows, whites)
        if not clips_all and (has_outliers := self.find_outliers(rows) & (whites == 0)).any():
            images[has_outliers] = source.read_images(
                rows[has_outliers], format.resizer, self._cache, pixel_range.limits
            )
        for index in np.flatnonzero(whites):
            images[index] *= pixel_range.high / whites[index]
            if format.rounds:
                images[index] = images[index].round().clip(0, 255)
        return images

    def get_conversion_whites(self, rows: np.ndarray) -> np.ndarray:
        """Return the white level of each file that is converted by its bit depth, else 0."""
        if self.source.dtype == np.uint8 or not self.format.converts_uint8:
            return np.zeros(len(rows))
        whites = self.source.get_white_levels(rows)
        # 16-bit files may hold 12-bit data, so a model fitted on such values does not convert them.
        keeps_16_bit = self.format.is_high_bit_depth or self.format.range.high > 255
        return np.where((whites == 255) | (not keeps_16_bit), whites, 0)

    def find_outliers(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the images that have values to clip."""
        (floor, ceiling), statistics = self.format.range.limits, self.statistics[rows]
        return (statistics["low"] < floor) | (statistics["high"] > ceiling)

    def _check_range(self, rows: np.ndarray, whites: np.ndarray) -> None:
        statistics, pixel_range = self.statistics[rows], self.format.range
        is_outside = np.where(
            whites > 0,
            _RANGE_16_BIT.find_out_of_range_images(statistics),
            pixel_range.find_out_of_range_images(statistics),
        )
        problems = {
            "fractional floats": pixel_range.find_fractional_images(statistics) & (whites == 0),
            "values far outside the pixel range": is_outside,
        }
        for problem, mask in problems.items():
            if mask.any():
                name = self.source.get_name(rows[mask.argmax()])
                raise self._create_range_error(f"{problem} in {name}", statistics[mask][:1])
        # One dark image is no evidence, so the whole input is examined if these are all atypical.
        if not self._is_encoding_checked:
            expected, statistics = self._select_statistics(statistics, whites)
            if expected.is_atypical(statistics):
                rows = np.arange(len(self.source))
                expected, statistics = self._select_statistics(
                    self.source.get_statistics(rows, self._cache), self.get_conversion_whites(rows)
                )
                if expected.is_other_encoding(statistics, expected is _RANGE_16_BIT):
                    raise self._create_range_error("another scale or bit depth", statistics)
            self._is_encoding_checked = True

    def _select_statistics(
        self, statistics: np.ndarray, whites: np.ndarray
    ) -> tuple[PixelRange, np.ndarray]:
        """Return the expected range, and the statistics without constant images and 8-bit files."""
        expected = _RANGE_16_BIT if whites.max() > 255 else self.format.range
        return expected, statistics[(whites != 255) & (statistics["high"] > statistics["low"])]

    def _create_range_error(self, problem: str, statistics: np.ndarray) -> ValueError:
        pixel_range = self.format.range
        return ValueError(
            f"X has {problem}: its values go from {statistics['low'].min():g} to "
            f"{statistics['high'].max():g}, but the model's pixel range is {pixel_range.low:g} to "
            f"{pixel_range.high:g}. Convert X to that range (for files, with loader=), or fit "
            "with a pixel_range=(low, high) that covers all the data."
        )
