"""The data of one fit."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from .._cache import Cache
from .._images import ImageLoader, ImageSource, Size, find_duplicates, warn_conflicting_labels
from .._targets import Grouping, Targets, check_groups, split_validation
from .context import FitContext, RandomStream

# A subsample has about as many pixels as 500 images of 224 px.
_SUBSAMPLE_PIXELS = 500 * 224**2


@dataclass(frozen=True)
class TrainingData:
    """Images with their targets."""

    source: ImageSource
    targets: Targets
    #: The loader for each way of reading, so that all phases of a fit share one decode.
    loaders: dict[Any, ImageLoader] = field(default_factory=dict, compare=False)

    @classmethod
    def from_input(
        cls,
        source: ImageSource,
        targets: Targets,
        rows: np.ndarray,
        groups: Any,
        cache: Cache | None,
    ) -> Self:
        """Return `rows` of the user's images and groups, with those rows' targets."""
        groups, source = check_groups(groups, len(source)), source.select_rows(rows)
        duplicate_ids = find_duplicates(source, cache, targets.label_names)
        warn_conflicting_labels(duplicate_ids, targets.label_names, rows)
        grouping = Grouping(duplicate_ids, None if groups is None else groups[rows])
        return cls(source, targets.with_grouping(grouping))

    def select_rows(self, rows: np.ndarray) -> "TrainingData":
        return TrainingData(self.source.select_rows(rows), self.targets.select_rows(rows))

    def split_validation(
        self, fraction: float, rng: np.random.Generator
    ) -> tuple["TrainingData", "TrainingData"]:
        """Return training and validation parts; near-duplicates and groups stay on one side."""
        train, valid = split_validation(self.targets, self.targets.grouping, fraction, rng)
        return self.select_rows(train), self.select_rows(valid)

    def subsample_rows(self, context: FitContext, size: Size, min_rows: int = 8) -> np.ndarray:
        """Return rows that are quick to embed at `size`, with `min_rows` or all of each class."""
        n_rows = _SUBSAMPLE_PIXELS // max(math.prod(size), 112**2)
        rng = context.create_rng(RandomStream.HEAD_ROWS)
        return self.targets.subsample_classes(n_rows, min_rows, rng)
