"""The rule behind `resize="auto"`: pad if the aspect ratio predicts the class."""

import numpy as np
from scipy import stats

from .._targets import Targets
from .._utils.params import is_auto
from ._resize import check_resize
from ._source import ImageSource

# Padding costs resolution, so the classes must explain this fraction of the variance.
# They explain 0.1 to 0.3 in the benchmarks of photos and tiles.
_MIN_EXPLAINED_VARIANCE = 0.35
_SIGNIFICANCE_LEVEL = 0.01
# In log2 of the aspect ratio. A mix of portrait and landscape photos, at 3:2, spans 1.2.
_MAX_STRETCHED_SPREAD = 1.4
# Aspect ratios that differ by about 2% or less are equal, as after rounding the sides.
_ROUNDING_VARIANCE = 0.02**2


def resolve_resize(
    resize: str,
    source: ImageSource,
    targets: Targets | None = None,
    weights: np.ndarray | None = None,
) -> str:
    """Return "pad" or "stretch" for the parameter `resize`.

    `weights` has a value for each row, and sums to 1 over each independent sample.
    """
    if not is_auto(check_resize(resize)):
        return resize
    heights, widths = source.get_sizes().T
    aspects = widths / heights
    if targets is None:
        spread = np.ptp(np.quantile(np.log2(aspects), [0.1, 0.9]))
        return "pad" if spread > _MAX_STRETCHED_SPREAD else "stretch"
    weights = np.ones(len(aspects)) if weights is None else weights
    # The absolute value is the elongation, which separates classes at any orientation.
    features = (np.log(aspects), np.abs(np.log(aspects)))
    return "pad" if any(_predicts_class(f, targets, weights) for f in features) else "stretch"


def _predicts_class(values: np.ndarray, targets: Targets, weights: np.ndarray) -> bool:
    """Return whether a one-way ANOVA finds a large, significant effect of the class."""
    counts, sums, squares = (targets.sum_by_class(weights * values**power) for power in range(3))
    counts, sums, squares = (column[counts > 0] for column in (counts, sums, squares))
    between_dof, within_dof = len(counts) - 1, counts.sum() - len(counts)
    if min(between_dof, within_dof) < 1:
        return False
    means = sums / counts
    within = (squares - sums * means).sum() / within_dof + _ROUNDING_VARIANCE
    statistic = counts @ (means - sums.sum() / counts.sum()) ** 2 / between_dof / within
    # Every class counts equally, as in balanced accuracy, less the sampling error of its mean.
    between = means.var() - within * np.mean(1 / counts) * between_dof / len(counts)
    is_significant = stats.f.sf(statistic, between_dof, within_dof) < _SIGNIFICANCE_LEVEL
    return bool(is_significant and between > _MIN_EXPLAINED_VARIANCE * (between + within))
