"""The recall targets, and the thresholds on held-out scores that meet them."""

import math
from typing import Any

import numpy as np
from scipy.stats import binom

from .._targets import encode_labels
from .._utils.params import check_number
from ._calibration_set import TOLERANCE, CalibrationSet

# Thresholds scale with this power of a class's training samples. A class that was learned from few
# of them scores its new ones lower, so one threshold for all would give it the lowest recall.
_SAMPLE_COUNT_EXPONENT = 0.25


class RecallTargets:
    """One recall for the mean over classes, or one for each of some classes, by column."""

    def __init__(self, recall: Any, confidence: Any, novelty: Any, classes: np.ndarray) -> None:
        self.labels = classes.tolist()
        self.confidence = None if confidence is None else _check_fraction("confidence", confidence)
        self.novelty = None if novelty is None else _check_fraction("novelty", novelty)
        self.mean = None if hasattr(recall, "keys") else _check_fraction("recall", recall)
        if self.mean is not None and confidence is not None:
            raise ValueError(
                f"confidence={self.confidence} requires recall to name classes, such as "
                f"recall={{{self.labels[-1]!r}: {self.mean}}}."
            )
        if self.mean is None and not len(recall):
            raise ValueError("recall must name at least one class, or be a number; got {}.")
        self.named: dict[int, float] = {}
        for label, value in dict(recall if self.mean is None else {}).items():
            (code,) = encode_labels(np.array([label]), classes, "recall")
            self.named[int(code)] = _check_fraction(f"recall[{label!r}]", value)

    def check_sample_size(self, calibration: CalibrationSet, noun: str) -> None:
        """Raise if a target has too few held-out groups, which the message calls `noun`."""
        for code, recall in self.named.items():
            count = calibration.select_rows(calibration.codes == code).count_groups()
            required = max(2, _count_required_groups(recall, self.confidence))
            if count < required:
                setting = "" if self.confidence is None else f" with confidence={self.confidence}"
                advice = "Add more"
                if count > 1:
                    advice += f", or set a recall of at most {self._find_max_recall(count):g}"
                raise ValueError(
                    f"recall[{self.labels[code]!r}]={recall}{setting} requires {required} {noun} "
                    f"of that class, but {count} can be held out. {advice}."
                )
        coverages = [("recall", self.mean, self.mean)]
        coverages.append(("novelty", self.novelty, self.novelty and 1 - self.novelty))
        for name, value, coverage in coverages:
            if coverage and calibration.count_groups() < _count_required_groups(coverage):
                raise ValueError(
                    f"{name}={value} requires {_count_required_groups(coverage)} {noun}, but "
                    f"{calibration.count_groups()} can be held out. Add more, or relax {name}."
                )
        n_groups = calibration.count_effective_groups()
        if self.mean is not None and self.mean > n_groups / (n_groups + 1) + TOLERANCE:
            counts = np.bincount(calibration.codes, calibration.weights)
            rarest = np.where(counts > 0, counts, np.inf).argmin()
            raise ValueError(
                f"recall={self.mean} requires {_count_required_groups(self.mean)} {noun}, but the "
                f"class-balanced effective sample size is {math.floor(10 * n_groups) / 10:g}: "
                f"{self.labels[rarest]!r} has only {counts[rarest]:.0f}. Add more of that class, "
                f"or set a recall of at most {self._find_max_recall(n_groups):g}."
            )

    def _find_max_recall(self, count: float) -> float:
        """Return the highest recall that `count` scores can guarantee, rounded down."""
        confidence = self.confidence
        recall = count / (count + 1) if confidence is None else (1 - confidence) ** (1 / count)
        return math.floor(1000 * recall + TOLERANCE) / 1000

    def compute_thresholds(
        self,
        probabilities: np.ndarray,
        calibration: CalibrationSet,
        prior: np.ndarray,
        counts: np.ndarray,
    ) -> np.ndarray:
        """Return each class's threshold, from the held-out rows' probabilities of their labels.

        `prior` is the class prior that the probabilities assume, and `counts` the independent
        samples that they were learned from. Infinity means no threshold.
        """
        thresholds, codes = np.full(len(prior), np.inf), calibration.codes
        for code, recall in self.named.items():
            scores, subset = probabilities[codes == code], calibration.select_rows(codes == code)
            if self.confidence is None:
                thresholds[code] = subset.find_threshold(scores, 1 - recall)
            else:
                rank = _find_threshold_rank(subset.count_groups(), recall, self.confidence)
                thresholds[code] = subset.find_order_statistic(scores, rank)
        if self.mean is not None:
            # A target_prior of 0 rules a class out.
            is_possible, scales = prior > 0, prior * counts**_SAMPLE_COUNT_EXPONENT
            relative = scales / scales.max()
            rows = is_possible[codes]
            scores = probabilities[rows] / relative[codes[rows]]
            threshold = calibration.select_rows(rows).find_threshold(scores, 1 - self.mean)
            thresholds[is_possible] = threshold * relative[is_possible]
            # Dividing and multiplying back must not fail a score that equals its threshold.
            tied = np.flatnonzero(rows)[scores == threshold]
            np.minimum.at(thresholds, codes[tied], probabilities[tied])
        return thresholds


def _find_threshold_rank(count: int, recall: float, confidence: float) -> int:
    """Return which of `count` scores, from 1 for the lowest, is the threshold."""
    confidences = binom.sf(np.arange(count), count, 1 - recall)
    return int((confidences >= confidence - TOLERANCE).sum())


def _count_required_groups(recall: float, confidence: float | None = None) -> int:
    """Return the smallest number of groups whose lowest score reaches `recall`."""
    if confidence is None:
        return max(1, math.ceil((1 - TOLERANCE) / (1 - recall) - 1))
    return max(1, math.ceil(math.log(1 - confidence + TOLERANCE, recall)))


def _check_fraction(name: str, value: Any) -> float:
    return float(check_number(name, value, 0, 1, above=True, below=True))
