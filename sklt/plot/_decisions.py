"""Plots of likely label errors, and of recall against the false positive rate."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._images import as_source
from .._images._previews import load_previews
from .._targets import encode_labels
from .._utils.params import check_number
from .._utils.rows import as_indexable, take_rows
from ._axes import enlarge_figure, escape_text, resolve_axes, set_percent_format
from ._image_grids import draw_captioned_images

_MAX_CURVES = 6
_RATE_TICKS = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


def suspects(
    report: Any,
    X: Any,
    *,
    n_images: int = 12,
    image_shape: tuple[int, ...] | None = None,
    loader: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the images with the highest label-error score, with their given and suggested labels.

    Parameters
    ----------
    report : DataFrame
        What `sklt.inspection.audit` returned, or some of its rows.
    X : images
        All that were audited.
    n_images : int, default=12
    image_shape, loader : default=None
        As in `LongTailImageClassifier`.
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.inspection import audit
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> report = audit(LongTailImageClassifier("linear", max_epochs=2), X, y, cv=2)
    >>> len(suspects(report, X, n_images=4).child_axes)
    4
    """
    if "suspicion" not in getattr(report, "columns", ()):
        raise TypeError("report must be the DataFrame from audit: call suspects(report, X).")
    if report.empty:
        raise ValueError("report has no rows to draw.")
    X = as_indexable(X)
    n_images = check_number("n_images", n_images, 1, integer=True)
    worst = report.reset_index(drop=True).nlargest(n_images, "suspicion")
    rows = _find_row_indices(report, X)[worst.index]
    source = as_source(take_rows(X, rows), BaseEstimator(), image_shape=image_shape, loader=loader)
    if source.kind == "features":
        raise ValueError("X has flat rows, so image_shape is required, such as (32, 32, 3).")
    captions = [
        "(no likelier class)" if label == other else f"→ {other}"
        for label, other in zip(worst["label"], worst["suggested"])
    ]
    return draw_captioned_images(load_previews(source), X, rows, list(worst["label"]), captions, ax)


def _find_row_indices(report: Any, X: Any) -> np.ndarray:
    """Return the index in `X` of each row of `report`, by its index label."""
    labels, audited = [str(label) for label in report.index], report.attrs.get("index")
    if hasattr(X, "iloc"):
        current = [str(label) for label in X.index]
        # A frame that was reordered or extended since the audit still has the same labels.
        audited = current if set(audited or labels) <= set(current) else audited
    audited = audited or [str(row) for row in range(len(X))]
    if len(audited) != len(X) or not set(labels) <= set(audited):
        raise ValueError(
            "The report's index must hold rows of X. Keep the index that audit returned, and pass "
            "all the images that were audited."
        )
    if labels == audited:
        return np.arange(len(labels))
    positions = {label: row for row, label in enumerate(audited)}
    if len(positions) < len(audited):
        raise ValueError(
            "The report's index has duplicate labels, so its rows cannot be found in X. Pass the "
            "whole report, or call reset_index(drop=True) on the data before audit."
        )
    return np.array([positions[label] for label in labels])


def recall_tradeoff(classifier: Any, labels: Any = None, *, ax: Any = None) -> Any:
    """Draw each class's held-out recall against its false positive rate, and its threshold.

    Parameters
    ----------
    classifier : fitted ConformalClassifier
    labels : label, list or None, default=None
        The classes to draw. None is those that have a threshold: at most the six rarest.
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> from sklt import ConformalClassifier, LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> clf = LongTailImageClassifier("linear", max_epochs=2)
    >>> alarm = ConformalClassifier(clf, {3: 0.9}, cv=2).fit(*load_digits_lt(return_X_y=True))
    >>> recall_tradeoff(alarm).get_ylabel()
    'recall'
    """
    check_is_fitted(classifier)
    if not hasattr(classifier, "false_alarm_curves_"):
        raise TypeError(
            f"classifier must be a ConformalClassifier, got a {type(classifier).__name__}. "
            "Fit ConformalClassifier(classifier) first."
        )
    curves, has_threshold = classifier.false_alarm_curves_, np.isfinite(classifier.thresholds_)
    if labels is None:
        rarest = np.argsort(classifier.class_counts_, kind="stable")
        codes = rarest[(has_threshold & ~np.isnan(curves[:, 0]))[rarest]][:_MAX_CURVES]
    else:
        codes = encode_labels(np.atleast_1d(labels), classifier.classes_, "labels")
    recalls = np.linspace(0, 1, curves.shape[1])
    ax, lines, names = resolve_axes(ax, 6, 4.2), [], []
    for code in codes:
        name, recall = escape_text(classifier.classes_[code], 50), classifier.recall_[code]
        false_alarms = classifier.false_alarm_rate_[code]
        lines += ax.step([*curves[code], 1], [*recalls, 1], where="post")
        if np.isnan(curves[code, 0]):
            name += ": no held-out images"
        elif has_threshold[code]:
            ax.scatter(false_alarms, recall, color=lines[-1].get_color(), zorder=3, clip_on=False)
            name += f": {recall:.0%} recall, {false_alarms:.1%} false alarms"
        names.append(name)
    # Linear up to 1% and logarithmic beyond, since useful rates are small and may be 0.
    ax.set_xscale("symlog", linthresh=0.01, linscale=0.5)
    ax.set_xticks(_RATE_TICKS, [f"{rate:.0%}" for rate in _RATE_TICKS])
    ax.set(xlabel="false alarms, among images of other classes", ylabel="recall")
    ax.set(xlim=(-0.0005, 1), ylim=(0, 1.03))
    set_percent_format(ax.yaxis)
    ax.grid(alpha=0.3)
    ax.legend(lines, names, loc="upper left", bbox_to_anchor=(0, -0.14), frameon=False)
    enlarge_figure(ax, 0, 0.21 * sum(name.count("\n") + 1 for name in names))
    return ax
