"""Out-of-fold scores of the linear heads that have a closed form in the features' moments."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial.distance import pdist
from sklearn.utils import gen_batches

from ..._targets import Folds, Grouping, Targets, make_indicator_matrix, split_folds
from ..._utils.rows import split_rows_by_class

_CHUNK_ROWS = 1024
# A few parameters need few rows, so this bounds the held-out scores that are kept.
_MAX_SCORES = 2**22
_CLUSTER_SIZE, _MIN_CLUSTERS = 12, 3
# In a larger class, one cluster hardly moves the mean, and clustering would be slow.
_MAX_CLUSTERED_SAMPLES = 300


class Moments(NamedTuple):
    """Weighted sums over rows, in float64. Those of disjoint rows add up."""

    gram: torch.Tensor
    class_sums: torch.Tensor
    class_weights: torch.Tensor
    feature_sum: torch.Tensor
    #: The weight of each of the N rows, or 0 if it is not in the sums.
    row_weights: torch.Tensor

    @classmethod
    def compute(cls, features: torch.Tensor, targets: Targets, rows: np.ndarray) -> Self:
        n_classes, n_features = len(targets.classes), features.shape[1]
        # In float32, rounding can exceed the variance of a class of near-identical images.
        gram, feature_sum, class_sums = (
            torch.zeros(*shape, n_features, dtype=torch.float64)
            for shape in ([n_features], [], [n_classes])
        )
        weights = targets.fit_weights
        for chunk in np.array_split(rows, len(rows) // (4 * _CHUNK_ROWS) + 1):
            values = features[chunk].double()
            weighted = values * torch.from_numpy(weights[chunk, None])
            gram += weighted.T @ values
            feature_sum += weighted.sum(0)
            class_sums += torch.from_numpy(targets.matrix[chunk].T @ weighted.numpy())
        class_weights = torch.from_numpy(targets.matrix[rows].T @ weights[rows])
        row_weights = torch.from_numpy(np.bincount(rows, weights[rows], len(weights)))
        return cls(gram, class_sums, class_weights, feature_sum, row_weights)


#: From the moments of some rows of a problem to a linear head's K×D weight and its bias.
type Solver = Callable[[Moments, "CrossFittedHead"], tuple[torch.Tensor, torch.Tensor]]


class CrossFittedHead:
    """A closed-form head, fitted on all rows and on the training rows of each fold.

    Attributes
    ----------
    n_features : int
        The columns that are solved for. Those that are all zero, as in an ignored part, are not.
    features : Tensor
        The rows, in an orthonormal basis that may have fewer dimensions.
    moments : Moments
    weight, bias : Tensor
        The fit on all rows.
    """

    def __init__(
        self, features: torch.Tensor, targets: Targets, solve: Solver, folds: Folds
    ) -> None:
        is_used = features.any(0)
        if drops_columns := bool(is_used.any() and not is_used.all()):
            features = features[:, is_used]
        self.targets, self._solve, (n_rows, self.n_features) = targets, solve, features.shape
        basis, self.features, rows = None, features, np.arange(n_rows)
        if n_rows < self.n_features:
            # The solution lies in the span of the rows, where it costs N³ instead of D³.
            basis, coordinates = torch.linalg.qr(features.T)
            self.features = coordinates.T
        self.moments = Moments.compute(self.features, targets, rows)
        self._weight, self.bias = solve(self.moments, self)
        self.weight = self._weight if basis is None else self._weight @ basis.T
        if drops_columns:
            self.weight = torch.zeros(len(self.bias), len(is_used)).masked_scatter(
                is_used, self.weight
            )
        self.fit_folds(folds)

    def fit_folds(self, folds: Folds) -> Self:
        """Replace the fits on each fold's training rows, and keep the one on all rows."""
        rows, self._fold_fits = np.arange(len(self.targets)), []
        for train, test in folds:
            held_out = Moments.compute(self.features, self.targets, np.delete(rows, train))
            remainder = Moments(*map(torch.sub, self.moments, held_out))
            self._fold_fits.append((test, *self._solve(remainder, self)))
        return self

    def compute_class_mean_scores(self) -> torch.Tensor:
        """Return each class's mean in-sample score on its own rows."""
        totals = (self._weight * self.moments.class_sums).sum(1)
        return totals / self.moments.class_weights.clamp_min(1e-12) + self.bias

    def sample_scores(self) -> tuple[np.ndarray, torch.Tensor, np.ndarray]:
        """Return a class-balanced subsample of rows, their scores, and which are out-of-fold.

        A row that no fold tests, such as a class's only one, has its in-sample scores.
        """
        n_rows = _MAX_SCORES // len(self.targets.classes)
        rows = self.targets.subsample_classes(n_rows, 1, np.random.default_rng(0))
        scores = torch.addmm(self.bias, self.features[rows], self._weight.T)
        is_held_out = np.zeros(len(rows), dtype=bool)
        for chunk, held_out in self.iter_scores(np.isin(np.arange(len(self.targets)), rows)):
            indices = np.searchsorted(rows, chunk)
            scores[indices], is_held_out[indices] = held_out, True
        return rows, scores, is_held_out

    def iter_scores(
        self, is_selected: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield rows and their out-of-fold scores, in chunks so that no N×K array exists."""
        for test, weight, bias in self._fold_fits:
            rows = test if is_selected is None else test[is_selected[test]]
            for chunk in gen_batches(len(rows), _CHUNK_ROWS) if len(rows) else ():
                yield rows[chunk], torch.addmm(bias, self.features[rows[chunk]], weight.T)


def split_group_folds(targets: Targets, n_folds: int) -> Folds:
    """Return folds that keep each of the user's groups, and each set of near-duplicates, whole."""
    return split_folds(targets, targets.grouping, n_folds, np.random.default_rng(0))


def split_cluster_folds(features: torch.Tensor, targets: Targets, n_folds: int) -> Folds:
    """Return folds of the user's groups or, without any, of within-class clusters of `features`.

    Several images of one object would otherwise make a rare class look easy.
    """
    if targets.grouping.groups is not None or targets.is_multilabel:
        return split_group_folds(targets, n_folds)
    grouping = Grouping(targets.grouping.duplicate_ids, _cluster_classes(features, targets))
    return split_folds(targets, grouping, n_folds, np.random.default_rng(0))


def _cluster_classes(features: torch.Tensor, targets: Targets) -> np.ndarray:
    """Return a cluster id for each row. Each set of near-duplicates is clustered as one point."""
    cluster_ids, n_clusters = np.empty(len(targets), dtype=int), 0
    for rows in filter(len, split_rows_by_class(targets.y)):
        _, ids, sizes = np.unique(
            targets.grouping.duplicate_ids[rows], return_inverse=True, return_counts=True
        )
        if _MIN_CLUSTERS < len(sizes) <= _MAX_CLUSTERED_SAMPLES:
            points = make_indicator_matrix(ids).T @ features[rows].numpy() / sizes[:, None]
            count = max(_MIN_CLUSTERS, len(sizes) // _CLUSTER_SIZE)
            ids = fcluster(ward(pdist(points)), count, "maxclust")[ids]
        cluster_ids[rows] = n_clusters + ids
        n_clusters += ids.max() + 1
    return cluster_ids
