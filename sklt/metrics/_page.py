"""A report as one self-contained HTML page, for readers who are not specialists."""

import base64
import html
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import numpy as np

from ._mistakes import Mistake
from ._tables import format_percent

_MAX_TABLE_ROWS, _MAX_MATRIX_CLASSES, _MAX_PAIRS = 20, 12, 10
_PAGE = """<!DOCTYPE html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Classification report</title><style>{}</style><h1>Classification report</h1>{}</html>"""
_CARDS = {
    "balanced_accuracy": ("Balanced accuracy", "Images recognised, if each class counts equally."),
    "head_accuracy": ("Common classes", "The same, for the third with most training images."),
    "tail_accuracy": ("Rare classes", "The same, for the third with fewest training images."),
    "worst_accuracy": ("Weakest class", "The same, for the class with the lowest figure."),
}
_BINARY_CARDS = {
    "balanced_accuracy": _CARDS["balanced_accuracy"],
    "tail_accuracy": ("Detection rate", "Images of {} that were recognised."),
    "false_alarm_rate": ("False alarms", "Other images that were mistaken for {}."),
}
_TAG_CARDS = {
    "recall": ("Recall", "True tags that were found, if each tag counts equally."),
    "tail_recall": ("Rare tags", "The same, for the third with fewest training images."),
    "precision": ("Precision", "Predicted tags that were right, if each tag counts equally."),
    "average_precision": ("Average precision", "How well a tag's images rank above the others."),
}
_PREVALENCES = {
    "uniform": "if all classes are equally common",
    "train": "at the class frequencies of the training set",
    "test": "in this test set",
}


def render_page(report: Any) -> str:
    """Return the HTML of a `LongTailReport` or a `TagReport`."""
    is_multilabel = "recall" in report.per_class
    sections = [_render_summary(report, is_multilabel), _render_recalls(report, is_multilabel)]
    if report.confusion is not None:
        sections.append(_render_tag_counts(report) if is_multilabel else _render_matrix(report))
    if figures := "".join(_render_mistake(mistake) for mistake in report.mistakes if mistake.jpeg):
        title = "Example mistakes" if np.isnan(report.mistakes[0].confidence) else "Worst mistakes"
        sections.append(
            f"<h2>{title}</h2><p>A confident mistake can be a wrong label.</p>"
            f'<div class="mistakes">{figures}</div>'
        )
    return _PAGE.format(files(__package__).joinpath("_page.css").read_text(), "\n".join(sections))


def _escape_name(name: Any) -> str:
    return f"<bdi>{html.escape(str(name))}</bdi>"


def _format_range(low: float, high: float) -> str:
    return "" if np.isnan(low) else f"{low:.0%} to {high:.0%}"


def _render_bar(*spans: tuple[float, float]) -> str:
    styles = (f"left:{low:.1%};width:{high - low:.1%}" for low, high in np.nan_to_num(spans))
    return '<div class="bar">' + "".join(f'<i style="{style}"></i>' for style in styles) + "</div>"


def _render_table(columns: dict[str, Iterable[Any]], css_class: str = "") -> str:
    """Return a table of cells that are already HTML. A long one is collapsed to its first rows."""
    header = "".join(f"<th>{title}</th>" for title in columns)
    rows = ["<tr>" + "".join(f"<td>{cell}</td>" for cell in row) for row in zip(*columns.values())]
    start = f'<div class="scroll"><table class="{css_class}"><tr>{header}'
    first, full = (start + "\n".join(p) + "</table></div>" for p in (rows[:_MAX_TABLE_ROWS], rows))
    if len(rows) <= 1.5 * _MAX_TABLE_ROWS:
        return full
    return f"{first}<details><summary>Show all {len(rows):,}</summary>{full}</details>"


def _render_summary(report: Any, is_multilabel: bool) -> str:
    counts, positive = report.per_class["test_count"], getattr(report, "positive_class", None)
    text = f"{len(counts):,} tags."
    if not is_multilabel:
        text = f"{len(counts):,} classes, tested on {counts.sum():,} samples. "
        text += f"Guessing would give a balanced accuracy of {1 / len(counts):.1%}."
    if report.is_grouped:
        text += " Images of one class from one group, such as an object, count as one sample."
    if report.unscored_rows:
        text += f" Left out, as they could not be tested: {len(report.unscored_rows):,} images."
    cards = _TAG_CARDS if is_multilabel else _BINARY_CARDS if positive is not None else _CARDS
    parts = []
    for key, (title, meaning) in cards.items():
        if key in report.summary:
            interval = _format_range(*getattr(report, "intervals", {}).get(key, (np.nan, np.nan)))
            meaning = meaning.format(_escape_name(positive))
            parts.append(
                f"<div><b>{title}</b><strong>{format_percent(report.summary[key])}</strong>"
                f"{interval and 'Likely '}{interval}<p>{meaning}</div>"
            )
    return f'<p>{text}</p><div class="cards">{"".join(parts)}</div>'


def _render_recalls(report: Any, is_multilabel: bool) -> str:
    noun, key = ("tag", "recall") if is_multilabel else ("class", "accuracy")
    order = np.lexsort((-report.per_class["test_count"], report.per_class[key]))
    columns = {name: values[order] for name, values in report.per_class.items()}
    recalls, intervals = columns[key], list(zip(columns["low"], columns["high"]))
    prevalence_name = "test" if is_multilabel else report.prevalence
    prevalence = _PREVALENCES.get(prevalence_name, "at the expected frequencies")
    text = f"<h2>Recall by {noun}</h2><p>Recall is the fraction of a {noun}'s images that were "
    text += "recognised.</p>"
    if len(recalls) > 1.5 * _MAX_TABLE_ROWS:
        counts, edges = np.histogram(recalls[~np.isnan(recalls)], np.arange(6) / 5)
        bars = [_render_bar((0, count / counts.sum())) for count in counts]
        ranges = map(_format_range, edges, edges[1:])
        text += _render_table({"Recall": ranges, "": bars, f"{noun.title()} count": counts})
    text += (
        f"<p>The weakest {noun} comes first. The dark line is the likely range of its recall "
        f"({report.confidence:.0%} confidence interval), which is wide with few test samples. "
        f"Precision is how often a prediction of the {noun} is right, {prevalence}.</p>"
    )
    return text + _render_table(
        {
            noun.title(): map(_escape_name, columns["class"]),
            "Recall": map(format_percent, recalls),
            "": [_render_bar((0, recall), span) for recall, span in zip(recalls, intervals)],
            "Likely range": [_format_range(*span) or "not tested" for span in intervals],
            "Precision": map(format_percent, columns["precision"]),
            "Test<br>samples": map("{:,}".format, columns["test_count"]),
            "Training<br>samples": map("{:,}".format, columns["train_count"]),
        }
    )


def _render_tag_counts(report: Any) -> str:
    order = np.argsort(-report.confusion[:, 1:3].sum(1), kind="stable")
    titles = ("Found", "Missed", "Wrongly added", "Rightly left out")
    counts = {title: map("{:,}".format, c) for title, c in zip(titles, report.confusion[order].T)}
    table = _render_table({"Tag": map(_escape_name, report.per_class["class"][order]), **counts})
    return f"<h2>Confusion by tag</h2><p>Image counts, most mistakes first.</p>{table}"


def _render_matrix(report: Any) -> str:
    names = np.array([_escape_name(name) for name in report.per_class["class"]], dtype=object)
    totals, cells = report.per_class["test_count"], report.confusion.tocoo()
    order = np.argsort(-cells.data, kind="stable")
    order = order[cells.row[order] != cells.col[order]]
    pairs, shown = np.transpose(cells.coords)[order], np.arange(len(names))
    text = (
        "<h2>Confusion matrix</h2><p>Each row shows what the images of one true class were "
        "predicted as. Blue is right, and orange is wrong."
    )
    if len(names) > _MAX_MATRIX_CLASSES:
        # In order of their confusions, so that the two classes of a pair are adjacent.
        shown = np.array([*dict.fromkeys([*pairs.flat, *shown])][:_MAX_MATRIX_CLASSES])
        text += f" Of {len(names):,} classes, these are the {len(shown)} most often confused."
    fractions = report.confusion[shown][:, shown].toarray() / np.maximum(totals[shown, None], 1)
    columns: dict[str, Iterable[Any]] = {"True class ↓ &ensp; Predicted →": names[shown]}
    for index, name in enumerate(names[shown]):
        columns[name] = [_render_cell(f, row == index) for row, f in enumerate(fractions[:, index])]
    if (remainders := (totals[shown] > 0) - fractions.sum(1)).max() > 1e-6:
        columns["<bdi><i>any other class</i></bdi>"] = [_render_cell(f, False) for f in remainders]
    text += f"</p>{_render_table(columns, 'matrix rotated' if len(shown) > 4 else 'matrix')}"
    if len(names) <= 2 or not len(pairs):
        return text
    (true, predicted), counts = pairs[:_MAX_PAIRS].T, cells.data[order]
    amounts = [f"{n / total:.0%} of {total:,}" for n, total in zip(counts, totals[true])]
    columns = {"True class": names[true], "Mistaken for": names[predicted], "Samples": amounts}
    return f"{text}<h2>Most frequent confusions</h2>{_render_table(columns, 'pairs')}"


def _render_cell(fraction: float, is_correct: bool) -> str:
    if fraction < 1e-6:
        return '<div style="background:#f7f8fa">&nbsp;</div>'
    # The square root keeps a small confusion visible.
    color = f"rgb({'70 140 220' if is_correct else '240 130 30'}/{0.8 * fraction**0.5:.2f})"
    return f'<div style="background:{color}">{round(100 * fraction) or "&lt;1"}%</div>'


def _render_mistake(mistake: Mistake) -> str:
    verb = {"confused": "Predicted", "added": "Wrongly added", "missed": "Missed"}[mistake.kind]
    confidence = "" if np.isnan(mistake.confidence) else f"Confidence: {mistake.confidence:.0%}<br>"
    image = base64.b64encode(mistake.jpeg).decode()
    return (
        f'<figure><img alt="" src="data:image/jpeg;base64,{image}">'
        f"<figcaption>Label: {_escape_name(mistake.label)}<br>"
        f"{verb}: {_escape_name(mistake.predicted)}<br>{confidence}"
        f"<small>{_escape_name(mistake.file_name or f'row {mistake.row}')}</small></figure>"
    )
