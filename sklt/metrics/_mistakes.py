"""The most confident misclassifications, and their thumbnails."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._targets import Tags
from .._utils.rows import as_indexable

MAX_MISTAKES = 24


class Mistake(NamedTuple):
    """One misclassified row. For tags, `predicted` is the tag that was "added" or "missed"."""

    row: int
    label: str
    predicted: str
    kind: str
    #: The probability of the wrong answer, or NaN without probabilities.
    confidence: float
    file_name: str | None = None
    jpeg: bytes = b""


def find_label_mistakes(
    y: np.ndarray,
    y_pred: np.ndarray,
    y_proba: np.ndarray | None,
    classes: np.ndarray,
    sample_ids: np.ndarray,
    count: int = MAX_MISTAKES,
) -> list[Mistake]:
    """Return the most confident mistakes. `classes` are the columns of `y_proba`."""
    rows = np.flatnonzero(y != y_pred)
    confidences = np.full(len(rows), np.nan)
    if y_proba is not None:
        confidences = y_proba[rows].sum(1, where=classes == y_pred[rows, None])
    return [
        Mistake(row, str(y[row]), str(y_pred[row]), "confused", confidence)
        for row, _, confidence in _select_worst(rows, y[rows], confidences, sample_ids, count)
    ]


def find_tag_mistakes(
    tags: Tags,
    y_pred: sparse.csr_array,
    y_proba: np.ndarray | None,
    sample_ids: np.ndarray,
    count: int = MAX_MISTAKES,
) -> list[Mistake]:
    """Return the most confident mistakes among the known labels in the columns of `y_pred`."""
    errors = (y_pred - tags.original_labels[:, : y_pred.shape[1]]).tocoo()
    rows, columns = np.compress(np.abs(errors.data) == 1, errors.coords, axis=1)
    confidences = np.full(len(rows), np.nan)
    if y_proba is not None and len(rows):
        confidences = np.abs(tags.y[rows, columns] - y_proba[rows, columns])
    mistakes = []
    for row, column, confidence in _select_worst(rows, columns, confidences, sample_ids, count):
        label = ", ".join(map(str, tags.select_rows(np.array([row])).to_lists()[0])) or "no tag"
        kind = "missed" if tags.y[row, column] else "added"
        mistakes.append(Mistake(row, label, str(tags.classes[column]), kind, confidence))
    return mistakes


def _select_worst(
    rows: np.ndarray, labels: np.ndarray, confidences: np.ndarray, ids: np.ndarray, count: int
) -> list[tuple[Any, ...]]:
    """Return the most confident entries, at most one for each of the rows' `ids`."""
    # Ties, which are all entries without probabilities, alternate between the classes.
    by_label = np.argsort(labels, kind="stable")
    ranks = np.arange(len(rows)) - np.searchsorted(labels[by_label], labels[by_label])
    order = by_label[np.lexsort((ranks, -confidences[by_label]))]
    order = order[np.sort(np.unique(ids[rows[order]], return_index=True)[1])[:count]]
    return list(zip(*(values[order].tolist() for values in (rows, labels, confidences))))


def attach_thumbnails(report: Any, X: Any, source: Any, rows: np.ndarray) -> Any:
    """Return `report` with its mistakes' thumbnails, if `X` holds images rather than features.

    `source` is the `ImageSource` of `X`, and `rows` are the report's rows in both.
    """
    # Imported here, since the rest of the package does not need torch.
    from .._images._previews import encode_jpeg, get_file_name, load_previews

    mistakes = [mistake._replace(row=int(rows[mistake.row])) for mistake in report.mistakes]
    if mistakes and source is not None and source.kind != "features":
        X, indices = as_indexable(X), np.array([mistake.row for mistake in mistakes])
        for index, image in enumerate(load_previews(source.select_rows(indices))):
            name = get_file_name(X, indices[index])
            mistakes[index] = mistakes[index]._replace(file_name=name, jpeg=encode_jpeg(image))
    return replace(report, mistakes=mistakes)
