"""Grids of images."""

from typing import Any

import numpy as np
import torch
from scipy import sparse

from .._estimator import get_fitted_model, preview_plan, read_source
from .._images import ImageLoader
from .._images._previews import get_file_name, load_previews, select_visible_channels
from .._targets import Tags, check_labels
from .._utils.params import check_number
from .._utils.rows import as_indexable
from .._utils.seeds import draw_seed, fork_random_state
from ..augment import Augmentation, HorizontalFlip
from ..metrics._mistakes import find_label_mistakes, find_tag_mistakes
from ..metrics._recalls import is_multilabel_task
from ._axes import escape_text, resolve_axes

_TITLE_WIDTH = 32
_LINE_INCHES = 0.145
_CAPTION_PREFIXES = {"confused": "→ ", "added": "+", "missed": "-"}


def augmented_samples(
    classifier: Any,
    X: Any,
    *,
    n_images: int = 4,
    n_versions: int = 7,
    random_state: Any = 0,
    ax: Any = None,
) -> Any:
    """Draw some of `X`, each beside augmented versions such as training would see.

    Parameters
    ----------
    classifier : LongTailImageClassifier
        Fitted or not. Its `augment` is shown.
    X : images
    n_images, n_versions : int, default=4 and 7
    random_state : int, RandomState or None, default=0
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> len(augmented_samples(LongTailImageClassifier(), digits.X, n_images=2).child_axes)
    16
    """
    seed, (plan, source) = draw_seed(random_state), preview_plan(classifier, X)
    flips = [HorizontalFlip()] if plan.recipe.augment.n_views > 1 else []
    augmentation, rng = Augmentation([plan.augment, flips]), np.random.default_rng(seed)
    rows = rng.permutation(len(source))[: check_number("n_images", n_images, 1, integer=True)]
    loader = ImageLoader.from_training_source(source, plan.size, resize=plan.resize)
    images = next(loader.iter_batches([rows]))
    columns = [images]
    with fork_random_state(seed):
        for version in range(check_number("n_versions", n_versions, 1, integer=True)):
            mixers = augmentation.mixers
            mixer = mixers[version % len(mixers)] if mixers else None
            columns.append(augmentation(images.clone(), len(rows), mixer, rng)[0])
    titles = ["original"] + [""] * (len(columns) * len(rows) - 1)
    return draw_grid(torch.stack(columns, 1).flatten(0, 1), titles, len(columns), 1.1, ax)


def confident_mistakes(
    classifier: Any, X: Any, y: Any, *, n_images: int = 12, ax: Any = None
) -> Any:
    """Draw the most confident misclassifications, which often indicate label errors.

    Each title has the file's name, or the row of an array, and its label; then the
    prediction and its probability. For tags, that is the worst one: added (+) or missed (-).

    Parameters
    ----------
    classifier : fitted LongTailImageClassifier or LongTailImageTagger
    X, y
        Images that it was not trained on, and their labels.
    n_images : int, default=12
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> clf = LongTailImageClassifier("linear", max_epochs=2).fit(digits.X, digits.y)
    >>> len(confident_mistakes(clf, digits.X_test, digits.y_test, n_images=4).child_axes)
    4
    """
    check_number("n_images", n_images, 1, integer=True)
    X, model = as_indexable(X), get_fitted_model(classifier)
    probabilities = classifier.predict_proba(X)
    classes, ids = model.decision.classes, np.arange(len(probabilities))
    y_pred = model.decision.predict_labels(probabilities)
    if is_multilabel_task(y, classifier):
        tags = Tags.from_extended_classes(classes, y, len(ids), "y")
        mistakes = find_tag_mistakes(tags, sparse.csr_array(y_pred), probabilities, ids, n_images)
    else:
        y = check_labels(y, len(ids))
        mistakes = find_label_mistakes(y, y_pred, probabilities, classes, ids, n_images)
    if not mistakes:
        ax = resolve_axes(ax, 4, 1)
        ax.set_axis_off()
        ax.text(0.5, 0.5, "No mistakes", ha="center", va="center", transform=ax.transAxes)
        return ax
    rows = np.array([mistake.row for mistake in mistakes])
    images = load_previews(read_source(classifier, X).select_rows(rows), model.format)
    captions = [f"{_CAPTION_PREFIXES[m.kind]}{m.predicted} ({m.confidence:.0%})" for m in mistakes]
    return draw_captioned_images(images, X, rows, [m.label for m in mistakes], captions, ax)


def draw_captioned_images(
    images: torch.Tensor, X: Any, rows: np.ndarray, labels: list[Any], captions: list[str], ax: Any
) -> Any:
    """Draw the images of `rows`, each under its file's name or its row, its label and a caption."""
    titles = []
    for row, label, caption in zip(rows, labels, captions):
        name = get_file_name(X, row)
        titles.append([f"row {row}: {label}", caption] if name is None else [name, label, caption])
    return draw_titled_images(images, titles, ax)


def draw_titled_images(images: torch.Tensor, titles: list[list[Any]], ax: Any) -> Any:
    """Draw each image under the lines of its title, which may hold user text."""
    texts = ["\n".join(escape_text(line, _TITLE_WIDTH) for line in lines) for lines in titles]
    return draw_grid(images, texts, min(4, len(images)), 2.4, ax)


def draw_grid(
    images: torch.Tensor, titles: list[str], n_columns: int, inches: float, ax: Any
) -> Any:
    """Draw into one axes, so that a grid can be placed like any other plot."""
    n_rows = -(-len(images) // n_columns)
    n_lines = 1 + max(title.count("\n") for title in titles) if all(titles) else 0
    side = inches * (0.75 if n_lines else 0.94)
    height = side + _LINE_INCHES * n_lines + 0.06 * inches
    ax = resolve_axes(ax, inches * n_columns, height * n_rows + 0.2)
    ax.set_axis_off()
    cell_height = side / height
    longest = max(len(line) for title in titles for line in title.split("\n"))
    for index, (image, title) in enumerate(zip(images, titles)):
        row, column = divmod(index, n_columns)
        cell = ax.inset_axes(
            [column / n_columns, 1 - (row + 1) / n_rows, 0.94 / n_columns, cell_height / n_rows]
        )
        cell.imshow(select_visible_channels(image), cmap="gray", vmin=0, vmax=1)
        cell.set_axis_off()
        cell.set_title(title, fontsize="small" if longest <= 26 else "x-small", pad=3)
    return ax
