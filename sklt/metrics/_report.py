"""One report on a test set: by class, by size of class, and at a stated prevalence."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.metrics import average_precision_score, precision_score, roc_auc_score

from .._targets import check_labels, check_labels_match, compute_nanmean, resolve_target_prior
from .._utils.params import check_choice, check_number, is_auto
from .._utils.rows import count_rows
from ._base import BaseReport
from ._intervals import GroupedRecalls, compute_group_weights, read_group_ids
from ._mistakes import attach_thumbnails, find_label_mistakes
from ._recalls import (
    collect_classes,
    is_multilabel_task,
    reorder_columns,
    select_head_and_tail,
    unwrap_classifier,
)
from ._tables import Table, format_interval, format_percent, make_class_table, make_table
from ._tag_report import TagReport, make_tag_report

_N_CALIBRATION_BINS = 15


@dataclass(repr=False)
class LongTailReport(BaseReport):
    """What `long_tail_report` returns. It prints as text, and as tables in a notebook.

    Parameters
    ----------
    summary : dict
        `balanced_accuracy`; `head_`, `tail_`, `many_`, `medium_`, `few_` and
        `worst_accuracy`; and, given probabilities, `calibration_error`. Two classes
        add `false_alarm_rate` and, given probabilities, `roc_auc` and `average_precision`.
    intervals : dict
        The low and high end for each accuracy but the worst, and for the false-alarm rate.
    per_class : dict of ndarray
        Columns, commonest class first, ready for `pandas.DataFrame`. `accuracy` is the
        recall. With `groups`, `test_count` counts groups.
    confidence : float
        The confidence level of the intervals.
    prevalence : str
        The name of the class distribution that precision and calibration assume.
    positive_class : label or None, default=None
        With two classes, the rarer in training, or the second if they tie.
    confusion : sparse array or None, default=None
        Sample counts by true class (row) and predicted class, in the order of `per_class`.
    mistakes : list, default=[]
        The most confident mistakes, at most one for each group, for `to_html`.
    is_grouped : bool, default=False
        Whether the report was computed with `groups`.
    y_pred, y_proba : ndarray or None, default=None
        From `cross_val_report`, the out-of-fold predictions for every row.
    unscored_rows : list of int, default=[]
        From `cross_val_report`, the rows that no fold could test.

    Examples
    --------
    >>> from sklt.metrics import long_tail_report
    >>> y_true, y_pred = ["cat", "lynx", "lynx"], ["cat", "cat", "lynx"]
    >>> report = long_tail_report(y_true, y_pred, {"cat": 90, "lynx": 4})
    >>> report.summary["tail_accuracy"], report.positive_class
    (0.5, 'lynx')
    """

    summary: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    per_class: dict[str, np.ndarray]
    confidence: float
    prevalence: str
    positive_class: Any = None

    def _make_tables(self) -> tuple[Table, Table]:
        interval, per_class = f"{self.confidence:.0%} interval", self.per_class
        overall = {
            "": [_LABELS.get(name, name.replace("_", " ")) for name in self.summary],
            "value": map(format_percent, self.summary.values()),
            interval: [format_interval(*self.intervals.get(name, ())) for name in self.summary],
        }
        classes = {
            "accuracy": map(format_percent, per_class["accuracy"]),
            interval: map(format_interval, per_class["low"], per_class["high"]),
            "precision": map(format_percent, per_class["precision"]),
        }
        return make_table(overall), make_class_table(self.per_class, "class", classes)

    def _make_note(self) -> str:
        calibration = " and calibration" if "calibration_error" in self.summary else ""
        note = f"Precision{calibration} at {self.prevalence} prevalence."
        if self.positive_class is not None:
            note += f" The positive class is {self.positive_class}."
        return note


_LABELS = {
    "head_accuracy": "head (commonest third)",
    "tail_accuracy": "tail (rarest third)",
    "many_accuracy": "many (over 100 images)",
    "medium_accuracy": "medium (20 to 100)",
    "few_accuracy": "few (under 20)",
    "worst_accuracy": "worst class",
    "false_alarm_rate": "false-alarm rate",
    "roc_auc": "ROC AUC",
}


def long_tail_report(
    y_true: Any,
    y_pred: Any,
    train_counts: Any,
    *,
    groups: Any = None,
    y_proba: Any = None,
    prevalence: Any = "auto",
    confidence: float = 0.95,
    images: Any = None,
) -> LongTailReport | TagReport:
    """Report the recall of each class and class size, with intervals.

    For tags, it reports each one's precision, recall, F1 and average precision, at the
    test set's prevalence. `y_true` and `y_pred` then take any form that a tagger's `fit` does.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples,)
    train_counts : array-like, dict or fitted classifier
        The training labels, their counts by label, or an sklt classifier, which may
        be in a pipeline or a search.
    groups : array-like of shape (n_samples,), default=None
        The object, patient or site of each test row. The rows of one group within one
        class count as one sample, and the intervals allow for errors that a group shares
        between classes. The test set's prevalence weights each group equally.
    y_proba : array-like of shape (n_samples, n_classes), default=None
        Probabilities of the sorted training classes. They add the expected
        calibration error, over 15 bins of confidence. With two classes, the second
        class's column is enough.
    prevalence : "auto", "uniform", "train", "test" or dict, default="auto"
        The class prior in use, to which the test rows are weighted for precision
        and calibration. "auto" is the `target_prior` of a classifier that is given
        as `train_counts`, and otherwise uniform.
    confidence : float, default=0.95
        The level of the intervals, which cover the sampling error of the test set only.
    images : images, default=None
        The test images, in any form that `predict` takes. The report keeps thumbnails of its
        worst mistakes, for `to_html`.

    Returns
    -------
    LongTailReport, or TagReport for tags

    References
    ----------
    Liu et al. (2019), "Large-Scale Long-Tailed Recognition in an Open World": many, medium
    and few. Agresti and Coull (1998), "Approximate Is Better than 'Exact' for Interval
    Estimation of Binomial Proportions". Guo et al. (2017), "On Calibration of Modern Neural
    Networks".

    Examples
    --------
    >>> report = long_tail_report([0, 0, 1, 1], [0, 0, 0, 1], {0: 500, 1: 5})
    >>> report.summary["tail_accuracy"]
    0.5
    """
    check_number("confidence", confidence, 0, 1, above=True, below=True)
    report: LongTailReport | TagReport
    if is_multilabel_task(y_true, train_counts):
        check_choice("prevalence for tags", prevalence, ("auto", "test"))
        report = make_tag_report(y_true, y_pred, train_counts, groups, y_proba, confidence)
    else:
        report = _make_report(y_true, y_pred, train_counts, groups, y_proba, prevalence, confidence)
    if images is None:
        return report
    source = _read_images(images, count_rows(y_true), unwrap_classifier(train_counts))
    return attach_thumbnails(report, images, source, np.arange(len(source)))


def _read_images(images: Any, n_rows: int, classifier: Any) -> Any:
    """Return the `ImageSource` of `images`, with the classifier's input settings if it has any."""
    from .._images import as_source

    options = {name: getattr(classifier, name, None) for name in ("image_shape", "loader")}
    source = as_source(images, BaseEstimator(), **options)
    if len(source) != n_rows or source.kind == "features":
        raise ValueError(
            f"images must hold one image for each of the {n_rows} rows of y_true; got "
            f"{len(source)} rows of {source.kind}. Reshape flat rows to images."
        )
    return source


def _make_report(
    y_true: Any,
    y_pred: Any,
    train_counts: Any,
    groups: Any,
    y_proba: Any,
    prevalence: Any,
    confidence: float,
) -> LongTailReport:
    y_true = check_labels(y_true, name="y_true")
    y_pred = check_labels(y_pred, len(y_true), "y_pred")
    classes, counts = collect_classes(y_true, train_counts)
    check_labels_match(y_pred, classes, "y_pred")
    codes, group_ids = np.searchsorted(classes, y_true), read_group_ids(groups, len(y_true))
    grouped = GroupedRecalls(codes, group_ids, y_true == y_pred, len(classes))
    recalls, test_counts = grouped.recalls, grouped.sample_counts
    summary, intervals = _summarize_recalls(grouped, counts, confidence)
    low, high = grouped.compute_class_intervals(confidence)

    test_prior = np.bincount(codes, compute_group_weights(group_ids), len(classes))
    prior, prior_name = _resolve_prevalence(prevalence, classes, counts, test_prior, train_counts)
    sample_weights = compute_group_weights(grouped.sample_ids)
    weights = sample_weights * prior[codes] / test_counts[codes]
    known = classes
    if y_proba is not None:
        y_proba, known = _check_probabilities(y_proba, classes, counts, len(y_true))
        summary["calibration_error"] = _compute_calibration_error(y_true, y_proba, known, weights)
    order, positive = np.argsort(-counts, kind="stable"), None
    if len(classes) == 2:
        common, rare = order
        positive = classes.tolist()[rare]
        summary["false_alarm_rate"] = float(1 - recalls[common])
        intervals["false_alarm_rate"] = (float(1 - high[common]), float(1 - low[common]))
        if y_proba is not None and len(known) == 2:
            summary |= _score_ranking(y_true == positive, y_proba[:, rare], sample_weights, weights)
    precision = precision_score(
        y_true, y_pred, labels=classes, average=None, sample_weight=weights, zero_division=np.nan
    )
    names = ("class", "train_count", "test_count", "accuracy", "low", "high", "precision")
    columns = (classes, counts, test_counts, recalls, low, high, precision)
    per_class = {name: column[order] for name, column in zip(names, columns)}
    is_class = np.isin(y_pred, classes)
    cells = codes[is_class], np.searchsorted(classes, y_pred[is_class])
    confusion = sparse.csr_array((sample_weights[is_class], cells), (len(classes), len(classes)))
    report = LongTailReport(summary, intervals, per_class, confidence, prior_name, positive)
    report.confusion, report.is_grouped = confusion[order][:, order], groups is not None
    report.mistakes = find_label_mistakes(y_true, y_pred, y_proba, known, grouped.sample_ids)
    return report


def _summarize_recalls(
    grouped: GroupedRecalls, counts: np.ndarray, confidence: float
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Return the mean recall of each subset of the classes, and its interval."""
    head, tail = select_head_and_tail(counts, grouped.recalls)
    subsets = {
        "balanced_accuracy": np.arange(len(counts)),
        "head_accuracy": head,
        "tail_accuracy": tail,
        "many_accuracy": np.flatnonzero(counts > 100),
        "medium_accuracy": np.flatnonzero((counts >= 20) & (counts <= 100)),
        "few_accuracy": np.flatnonzero(counts < 20),
    }
    summary = {name: compute_nanmean(grouped.recalls[subset]) for name, subset in subsets.items()}
    summary["worst_accuracy"] = float(np.nanmin(grouped.recalls))
    return summary, {name: grouped.compute_interval(subsets[name], confidence) for name in subsets}


def _resolve_prevalence(
    prevalence: Any, classes: np.ndarray, counts: np.ndarray, test_prior: np.ndarray, model: Any
) -> tuple[np.ndarray, str]:
    """Return the class prior that `prevalence` specifies, and its name in the report."""
    if is_auto(prevalence):
        prevalence = getattr(unwrap_classifier(model), "target_prior", None)
        if prevalence is None:
            prevalence = "uniform"
        elif not isinstance(prevalence, str):
            # A class that is absent from training has a prior of 0.
            prior, is_trained = np.zeros(len(classes)), counts > 0
            prior[is_trained] = resolve_target_prior(
                prevalence, classes[is_trained], counts[is_trained]
            )
            return prior, "target_prior's"
    name = "the given"
    if isinstance(prevalence, str):
        name = check_choice("prevalence", prevalence, ("auto", "uniform", "train", "test"))
    if name == "test":
        return test_prior, name
    return resolve_target_prior(prevalence, classes, counts, "prevalence"), name


def _check_probabilities(
    y_proba: Any, classes: np.ndarray, counts: np.ndarray, n_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities, and their classes: all, or those that were trained on."""
    proba = np.asarray(y_proba)
    if proba.ndim == 1 and len(classes) == 2:
        proba = np.column_stack([1 - proba, proba])
    known = classes if proba.shape[1:] == classes.shape else classes[counts > 0]
    if proba.shape != (n_rows, len(known)):
        raise ValueError(
            f"y_proba has shape {np.shape(y_proba)}, but there are {n_rows} rows and "
            f"{len(known)} classes."
        )
    if not (proba >= 0).all():
        raise ValueError("y_proba must hold probabilities, as from predict_proba, not logits.")
    return reorder_columns(y_proba, known) if hasattr(y_proba, "columns") else proba, known


def _score_ranking(
    is_positive: np.ndarray, scores: np.ndarray, sample_weights: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the ROC AUC and the average precision, or NaN if a class has no weight.

    `weights` are `sample_weights` at the report's prevalence.
    """
    roc_auc = precision = np.nan
    if is_positive.any() and not is_positive.all():
        roc_auc = roc_auc_score(is_positive, scores, sample_weight=sample_weights)
    if weights[is_positive].any() and weights[~is_positive].any():
        precision = average_precision_score(is_positive, scores, sample_weight=weights)
    return {"roc_auc": float(roc_auc), "average_precision": float(precision)}


def _compute_calibration_error(
    y: np.ndarray, proba: np.ndarray, classes: np.ndarray, weights: np.ndarray
) -> float:
    confidences, is_correct = proba.max(1), classes[proba.argmax(1)] == y
    bins = np.minimum(confidences * _N_CALIBRATION_BINS, _N_CALIBRATION_BINS - 1).astype(int)
    gaps = np.bincount(bins, weights * (confidences - is_correct))
    return float(np.abs(gaps).sum() / weights.sum())
