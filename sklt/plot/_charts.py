"""Charts of counts, scores and training."""

from collections import defaultdict
from typing import Any

import numpy as np
from sklearn import metrics

from .._targets import split_head_and_tail
from .._utils.optional import import_optional
from .._utils.rows import factorize
from ..metrics import long_tail_report
from ..metrics._intervals import compute_group_weights, read_group_ids
from ..metrics._recalls import count_classes, is_multilabel_task
from ._axes import (
    enlarge_figure,
    escape_text,
    fit_tick_labels,
    resolve_axes,
    set_class_ticks,
    set_count_format,
    set_percent_format,
)
from ._tags import select_tested_classes, tag_scores

# The score of each kind of target, and its short name.
_SCORES = {"balanced_accuracy": "accuracy", "average_precision": "average precision"}
_MAX_ANNOTATIONS = 12
_MAX_ANNOTATION_LENGTH = 24


def class_counts(y: Any, *, ax: Any = None) -> Any:
    """Draw the images in each class, commonest first, with the tail marked.

    Parameters
    ----------
    y : array-like, dict or fitted classifier
        The labels, their counts by label, or an sklt classifier.
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> class_counts({"cat": 900, "fox": 60, "lynx": 4}).get_ylabel()
    'images'
    """
    classes, counts = zip(*sorted(count_classes(y).items(), key=lambda pair: -pair[1]))
    ax, positions = resolve_axes(ax, 8 if len(classes) > 4 else 5, 4.5), np.arange(len(classes))
    is_tail = np.isin(positions, split_head_and_tail(np.array(counts))[1])
    for mask, label in [(~is_tail, None), (is_tail, "tail (rarest third)")]:
        bars = ax.bar(positions[mask], np.array(counts)[mask], label=label, log=True)
        if len(classes) <= 20:
            ax.bar_label(bars, fmt="{:,.0f}", fontsize="small")
    ax.set(ylabel="images", ylim=(0.7, 1.6 * max(counts)))
    set_count_format(ax.yaxis)
    set_class_ticks(ax.xaxis, classes)
    ax.legend()
    fit_tick_labels(ax)
    return ax


def class_accuracy(
    y_true: Any, y_pred: Any, train_counts: Any, *, groups: Any = None, ax: Any = None
) -> Any:
    """Draw each class's recall, with its 95% interval, against its training count.

    With many classes, only the worst are named. Tags are drawn by `tag_scores`.

    Parameters
    ----------
    y_true, y_pred, train_counts, groups
        As in `sklt.metrics.long_tail_report`.
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> y, predicted = ["cat", "cat", "cat", "lynx"], ["cat", "cat", "lynx", "lynx"]
    >>> class_accuracy(y, predicted, {"cat": 900, "lynx": 4}).get_xlabel()
    'training images'
    """
    if is_multilabel_task(y_true, train_counts):
        return tag_scores(y_true, y_pred, train_counts, groups=groups, ax=ax)
    report = long_tail_report(y_true, y_pred, train_counts, groups=groups)
    columns = select_tested_classes(report)
    ax, counts = resolve_axes(ax, 7, 4.5), np.maximum(columns["train_count"], 0.5)
    is_small = len(counts) <= _MAX_ANNOTATIONS
    ax.vlines(counts, columns["low"], columns["high"], alpha=0.4 if is_small else 0.12)
    ax.scatter(counts, columns["accuracy"], s=30 if is_small else 14, zorder=3)
    mean = report.summary["balanced_accuracy"]
    ax.axhline(mean, color="grey", linestyle="--", label=f"balanced accuracy {mean:.1%}")
    indices = np.sort(np.argsort(columns["accuracy"])[: _MAX_ANNOTATIONS if is_small else 3])
    _annotate_points(ax, columns["class"][indices], counts[indices], columns["accuracy"][indices])
    ax.set(xscale="log", xlabel="training images", ylabel="accuracy", ylim=(-0.03, 1.03))
    set_count_format(ax.xaxis)
    set_percent_format(ax.yaxis)
    ax.legend(loc="lower right")
    return ax


def _annotate_points(ax: Any, names: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> None:
    """Write short names beside their points. Long ones get numbers, and a legend under the plot."""
    uses_legend = max(len(str(name)) for name in names) > _MAX_ANNOTATION_LENGTH
    separator, rotation = (", ", 0) if uses_legend else ("\n", 90)
    # Rare classes often share a point.
    labels_by_point = defaultdict(list)
    for number, (name, point) in enumerate(zip(names, zip(xs, ys)), 1):
        labels_by_point[point].append(str(number) if uses_legend else escape_text(name))
    style = {"textcoords": "offset points", "fontsize": "x-small", "rotation": rotation}
    for point, texts in labels_by_point.items():
        offset, alignment = ((4, 4), "bottom") if point[1] < 0.5 else ((4, -4), "top")
        ax.annotate(separator.join(texts), point, offset, va=alignment, **style)
    if uses_legend:
        legend = "\n".join(f"{i}: {escape_text(name, 80)}" for i, name in enumerate(names, 1))
        below = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "top"}
        ax.annotate(legend, (0, 0), (0, -40), fontsize="small", **below)
        enlarge_figure(ax, 0, 0.14 * (legend.count("\n") + 1))


def confusion_matrix(
    y_true: Any, y_pred: Any, train_counts: Any, *, groups: Any = None, ax: Any = None
) -> Any:
    """Draw the confusion matrix, in percent of each true class, commonest class first.

    A bias towards common classes shows as dark cells to the left of the diagonal.

    Parameters
    ----------
    y_true, y_pred, train_counts, groups
        As in `sklt.metrics.long_tail_report`.
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> y, predicted = ["cat", "cat", "cat", "lynx"], ["cat", "cat", "lynx", "lynx"]
    >>> confusion_matrix(y, predicted, y).images[0].get_array().round().tolist()
    [[67.0, 33.0], [0.0, 100.0]]
    """
    if is_multilabel_task(y_true, train_counts):
        raise ValueError("confusion_matrix needs one label per image in y_true. Use tag_scores.")
    known = long_tail_report(y_true, y_pred, train_counts).per_class["class"]
    classes = np.concatenate([known, np.setdiff1d(y_pred, known)])
    group_ids, codes = read_group_ids(groups, len(y_true)), factorize(np.ravel(y_true).tolist())
    weights = compute_group_weights(group_ids * len(classes) + codes)
    percentages = 100 * metrics.confusion_matrix(
        y_true, y_pred, labels=classes, sample_weight=weights, normalize="true"
    )
    side = min(9, 4.5 + 0.25 * len(classes))
    ax = resolve_axes(ax, side + 0.8, side)
    display = metrics.ConfusionMatrixDisplay(percentages)
    display.plot(ax=ax, cmap="Blues", include_values=len(classes) <= 15, values_format=".0f")
    display.im_.set_clim(0, 100)
    display.im_.colorbar.set_label("% of the true class")
    set_class_ticks(ax.xaxis, classes)
    set_class_ticks(ax.yaxis, classes)
    fit_tick_labels(ax)
    return ax


def training_curves(classifier: Any, *, ax: Any = None) -> Any:
    """Draw the loss of each epoch, and the validation scores if there are any.

    Parameters
    ----------
    classifier : fitted LongTailImageClassifier, or its `history_`
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> clf = LongTailImageClassifier("linear", max_epochs=2).fit(digits.X, digits.y)
    >>> len(training_curves(clf).lines[0].get_ydata())
    2
    """
    history, ax = getattr(classifier, "history_", classifier), resolve_axes(ax, 7, 4)
    epochs = [row["epoch"] for row in history]
    style = {"marker": "." if len(epochs) < 30 else None}
    lines = []
    for key, label in [("train_loss", "training loss"), ("valid_loss", "validation loss")]:
        if key in history[0]:
            lines += ax.plot(epochs, [row[key] for row in history], label=label, **style)
    for name in [name for name in _SCORES if f"valid_{name}" in history[0]]:
        right, scores = ax.twinx(), [row[f"valid_{name}"] for row in history]
        lines += right.plot(epochs, scores, "C2", label=f"validation {_SCORES[name]}", **style)
        right.set_ylabel(name.replace("_", " "))
        set_percent_format(right.yaxis)
    ax.set(xlabel="epoch", ylabel="loss")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(handles=lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def strategy_comparison(results: Any, *, metric: str | None = None, ax: Any = None) -> Any:
    """Draw strategies from best to worst.

    Parameters
    ----------
    results : DataFrame, dict or fitted search
        From `compare_strategies`: bars are the paired intervals, so one that
        reaches the dashed line may be as good as the best. Or a search, or its
        `cv_results_`: bars are a standard deviation over the folds.
    metric : str or None, default=None
        Which of a search's several scores to draw; by default the first.
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> results = {
    ...     "params": [{"lr": 0.1}, {"lr": 0.01}],
    ...     "mean_test_score": [0.7, 0.8],
    ...     "std_test_score": [0.03, 0.02],
    ... }
    >>> strategy_comparison(results).get_yticklabels()[0].get_text()
    'lr=0.01'
    """
    table = import_optional("pandas").DataFrame(getattr(results, "cv_results_", results))
    if "params" in table:
        first_score = next(column for column in table if column.startswith("mean_test_"))
        metric = metric or first_score.removeprefix("mean_test_")
        names = [
            ", ".join(f"{k.split('__')[-1]}={v}" for k, v in p.items()) for p in table["params"]
        ]
        scores, std = table[[f"mean_test_{metric}", f"std_test_{metric}"]].to_numpy().T
        low, high, label = scores - std, scores + std, f"{metric}, ± spread over folds"
    else:
        metric = getattr(results, "attrs", {}).get("ranked_by", "balanced_accuracy")
        names, scores = list(table.index), table[metric].to_numpy()
        best = scores - table["difference"].to_numpy()
        low, high = (best + table[end].to_numpy() for end in ("difference_low", "difference_high"))
        label = f"{metric.replace('_', ' ')}, with paired 95% interval"
    order, positions = np.argsort(-scores, kind="stable"), np.arange(len(scores))
    names = [escape_text(name) for name in names]
    n_lines = 1 + max(name.count("\n") for name in names)
    ax = resolve_axes(ax, 6.5, 1.5 + (0.15 + 0.15 * n_lines) * len(scores))
    ax.axvline(np.nanmax(scores), color="grey", linestyle="--")
    ax.hlines(positions, low[order], high[order])
    ax.scatter(scores[order], positions, zorder=3, label="all classes")
    tail = f"tail_{metric.removeprefix('balanced_')}"
    if metric in _SCORES and tail in table:
        ax.scatter(table[tail].to_numpy()[order], positions, marker="x", label="tail")
        set_percent_format(ax.xaxis)
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    ax.set_yticks(positions, [names[i] for i in order], fontsize="small")
    ax.set(xlabel=escape_text(label, 80), ylim=(len(scores) - 0.5, -0.5))
    fit_tick_labels(ax)
    return ax
