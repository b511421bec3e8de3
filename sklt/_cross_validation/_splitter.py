"""The multi-label folds, as a scikit-learn splitter."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator

from .._images import find_input_duplicates
from .._targets import Grouping, Tags, check_groups, make_folds
from .._utils.params import check_number
from .._utils.rows import as_indexable, count_rows
from .._utils.seeds import draw_seed


class TagKFold(BaseCrossValidator):
    """Iteratively stratified multi-label folds that keep groups and near-duplicates together.

    The only image or group of a tag always trains, and is in no test fold.

    Parameters
    ----------
    n_splits : int, default=5
        The number of folds.
    random_state : int, RandomState or None, default=0
        Seeds the shuffle.

    Examples
    --------
    >>> from sklt.model_selection import TagKFold
    >>> X, y = [[1], [2], [3], [4]], [["sea", "ship"], ["sea", "ship"], ["sea"], []]
    >>> [sum("ship" in y[row] for row in test) for _, test in TagKFold(2).split(X, y)]
    [1, 1]
    """

    __metadata_request__split = {"groups": True}

    def __init__(self, n_splits: int = 5, random_state: Any = 0) -> None:
        self.n_splits = n_splits
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return check_number("n_splits", self.n_splits, 2, integer=True)

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training and test rows of each fold. `y` is as in a tagger's `fit`."""
        X, rng = as_indexable(X), np.random.default_rng(draw_seed(self.random_state))
        tags = Tags.from_input(y, count_rows(X), None)[0]
        duplicate_ids = find_input_duplicates(X, [], tags.label_set_ids)
        grouping = Grouping(duplicate_ids, check_groups(groups, len(tags)))
        folds = make_folds(self.get_n_splits(), X, groups, tags, grouping, rng)
        if len(folds) < self.n_splits:
            raise ValueError(
                f"n_splits={self.n_splits} exceeds the {len(folds)} folds that the distinct images "
                "or groups allow. Lower n_splits."
            )
        yield from folds
