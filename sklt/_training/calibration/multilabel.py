"""Held-out scores of tags, and the calibration and thresholds that follow from them."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from ..._targets import Tags, make_indicator_matrix

# Bins are even in asinh(logit): narrow near 0, and reaching ±45.
_N_BINS, _ASINH_LIMIT = 512, 4.5
_BIN_CENTRES = np.sinh((np.arange(_N_BINS) + 0.5) * 2 * _ASINH_LIMIT / _N_BINS - _ASINH_LIMIT)
#: Rows to score at a time, so that no N×K array is ever made.
CHUNK_ROWS = 1024
# The standard deviations of the priors on a log slope, and on an offset.
_SHARED_SLOPE, _TAG_SLOPE = 1.0, 0.3
_SHARED_OFFSET, _TAG_OFFSET = 3.0, 1.0
# The held-out images of a tag at which its own best F1, and then its own best
# threshold, counts as much as the shared rule.
_F1_PSEUDO_SAMPLES, _THRESHOLD_PSEUDO_SAMPLES = 5, 100
# A few images show only part of a tag's variety, and little of how common it is. So below
# this count and the mean count, its F1 is judged as if they were repeated up to it.
_RARE_TAG_SAMPLES = 100


class TagScoreHistogram:
    """Histograms of each tag's logits, for the rows with it and those without.

    Their size does not grow with the rows.
    """

    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        self.positives, self.negatives = np.zeros((2, len(tags.classes), _N_BINS))
        # A tag that occurs in one group has no positive that a model could be scored on.
        by_group = make_indicator_matrix(tags.grouping.group_ids).T @ tags.y
        self._is_scorable = (by_group > 0).sum(0) > 1

    def add_scores(self, rows: np.ndarray, logits: np.ndarray) -> None:
        """Count the logits of `rows`, from a model that did not train on them."""
        bins = (
            ((np.arcsinh(logits) + _ASINH_LIMIT) * (_N_BINS / 2 / _ASINH_LIMIT))
            .clip(0, _N_BINS - 1)
            .astype(int)
        )
        cells = bins + _N_BINS * np.arange(bins.shape[1])
        labels = self._tags.get_batch(rows)
        weights = self._tags.fit_weights[rows, None] * self._is_scorable
        for counts, mask in [(self.positives, labels == 1), (self.negatives, labels == 0)]:
            counts += np.bincount(cells[mask], weights[mask], counts.size).reshape(counts.shape)

    def fit_platt_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each tag's slope and offset, by Platt scaling shrunk towards a shared fit.

        The shared offset may depend on a tag's odds, as the error of a loss often does.
        """
        tag, bin_index = np.nonzero(self.positives + self.negatives)
        z, positives, negatives = (
            _BIN_CENTRES[bin_index],
            self.positives[tag, bin_index],
            self.negatives[tag, bin_index],
        )
        n_tags, log_odds = len(self.positives), np.log(self._tags.odds)
        prior_stds = np.concatenate(
            [[_SHARED_SLOPE, _SHARED_OFFSET, 1.0], np.repeat([_TAG_SLOPE, _TAG_OFFSET], n_tags)]
        )
        # Each parameter is scaled by its evidence, without which L-BFGS crawls.
        evidence = np.minimum(self.positives.sum(1), self.negatives.sum(1))
        scales = (
            prior_stds**-2 + np.concatenate([[evidence.sum()] * 3, evidence, evidence])
        ) ** -0.5

        def unpack_parameters(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            tag_slopes, tag_offsets = values[3:].reshape(2, n_tags)
            return np.exp(values[0] + tag_slopes), values[1] + values[2] * log_odds + tag_offsets

        def compute_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            values = scaled * scales
            slopes, offsets = unpack_parameters(values)
            logits = slopes[tag] * z + offsets[tag]
            errors = (positives + negatives) * expit(logits) - positives
            by_slope = slopes * np.bincount(tag, errors * z, n_tags)
            by_offset = np.bincount(tag, errors, n_tags)
            shared = [by_slope.sum(), by_offset.sum(), by_offset @ log_odds]
            gradient = np.concatenate([shared, by_slope, by_offset]) + values / prior_stds**2
            loss = (positives + negatives) @ np.logaddexp(0, logits) - positives @ logits
            return loss + np.square(values / prior_stds).sum() / 2, gradient * scales

        options = {"ftol": 1e-7, "maxiter": 500}
        best = minimize(
            compute_loss, np.zeros(len(scales)), jac=True, method="L-BFGS-B", options=options
        )
        return unpack_parameters(best.x * scales)

    def estimate_thresholds(self, slopes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the calibrated probability from which each tag's F1 should be best.

        The shared rule is half of the best F1 that a tag can reach (Lipton et al. 2014).
        A tag with many held-out images moves towards the threshold that was best on them.
        A miss of a rare tag costs more than one of a common tag.
        """
        n_positives = self.positives.sum(1)
        if not n_positives.any():
            return np.full(len(slopes), 0.5)
        true_positives, false_positives = (
            c[:, ::-1].cumsum(1)[:, ::-1] for c in (self.positives, self.negatives)
        )
        counts = self._tags.sample_counts
        reference_count = min(counts.mean(), _RARE_TAG_SAMPLES)
        repeats = np.maximum(reference_count / np.maximum(counts, 1), 1)
        f1 = (
            2
            * true_positives
            / np.maximum(
                true_positives + false_positives / repeats[:, None] + n_positives[:, None], 1e-12
            )
        )
        best, confidence = f1.max(1), n_positives / (n_positives + _F1_PSEUDO_SAMPLES)
        rule = logit(
            (confidence * best + (1 - confidence) * np.average(best, weights=confidence)) / 2
        )
        rule -= np.log(repeats)
        # Of equally good thresholds, the nearest to the rule.
        edges = np.sinh(np.arcsinh(_BIN_CENTRES) - _ASINH_LIMIT / _N_BINS)
        gaps = slopes[:, None] * edges + (offsets - rule)[:, None]
        nearest = np.where(f1 >= best[:, None] - 1e-12, np.abs(gaps), np.inf).argmin(1)
        tag_gaps = gaps[np.arange(len(gaps)), nearest]
        return expit(rule + tag_gaps * n_positives / (n_positives + _THRESHOLD_PSEUDO_SAMPLES))
