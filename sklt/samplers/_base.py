"""The base class of the samplers, for imbalanced-learn, a DataLoader and the estimator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from imblearn.base import BaseSampler
from imblearn.utils import check_target_type
from scipy import sparse
from sklearn.utils import get_tags
from sklearn.utils.validation import check_consistent_length, validate_data

from .._targets import Tags, check_counts, compute_training_progress, is_multilabel_target
from .._utils.params import check_number
from .._utils.rows import take_rows
from .._utils.seeds import draw_seed
from ._pipeline import check_no_row_metadata
from ._polars import convert_from_polars, is_polars, restore_polars


@dataclass
class TrainingSet:
    """The argument of `Sampler.plan`.

    Parameters
    ----------
    y : ndarray of shape (n_samples,)
        The labels.
    batch_size : int
        The rows in a batch.
    rng : numpy.random.Generator
        The generator to use for every random draw.
    read_rows : callable
        Returns a copy of the images, or of their frozen features, as flat float rows.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.samplers import PowerSampler, TrainingSet
    >>> y = np.array(["cat", "cat", "lynx"])
    >>> data = TrainingSet(y, 2, np.random.default_rng(0), lambda: np.zeros((3, 64)))
    >>> PowerSampler(q=0).plan(data).row_probabilities(0.0)
    array([0.25, 0.25, 0.5 ])
    """

    y: Any
    batch_size: int
    rng: np.random.Generator
    read_rows: Callable[[], np.ndarray]


@dataclass
class Plan:
    """The result of `Sampler.plan`: how to draw the epochs of one training set.

    Parameters
    ----------
    row_probabilities : callable
        Takes the training progress, 0 to 1, and returns each row's expected fraction of an epoch.
    draw : callable
        Takes the training progress and returns the row indices of the next epoch, in order.
    epoch_size : int
        How many indices `draw` returns.
    X, y : ndarray or None, default=None
        Flat rows and labels that replace the training set, if the sampler made new rows.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.samplers import Plan, Sampler
    >>> class InOrder(Sampler):
    ...     def plan(self, data):
    ...         n = len(data.y)
    ...         return Plan(lambda _: np.full(n, 1 / n), lambda _: np.arange(n), n)
    >>> list(InOrder().batches(["cat", "cat", "lynx"], batch_size=2))
    [[0, 1], [2]]
    """

    row_probabilities: Callable[[float], np.ndarray]
    draw: Callable[[float], np.ndarray]
    epoch_size: int
    X: np.ndarray | None = None
    y: np.ndarray | None = None


class Sampler(BaseSampler):
    """Base class of the samplers. A subclass writes `class_mass`.

    Parameters
    ----------
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    Attributes
    ----------
    sample_indices_ : ndarray
        The rows that `fit_resample` returned, unless it made new ones.
    takes_tags : bool
        Whether it supports multi-label targets.
    depends_on_rows : bool
        Whether the draws depend on the rows themselves, not only on their labels. If False,
        the rows of one group are drawn as one sample. True for a subclass that overrides
        `plan`, unless it sets False.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.samplers import Sampler
    >>> class Logarithmic(Sampler):
    ...     def class_mass(self, counts, progress):
    ...         return np.log1p(counts)
    >>> Logarithmic().class_probabilities([999, 9])
    array([0.75, 0.25])
    """

    _sampling_type = "bypass"
    _parameter_constraints: dict[str, Any] = {}
    sampling_strategy: Any = "auto"
    takes_tags = False
    depends_on_rows = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if {"plan", "depends_on_rows"} & {*vars(base)})
        if "depends_on_rows" not in vars(owner):
            cls.depends_on_rows = True

    def __init__(self, random_state: Any = None) -> None:
        self.random_state = random_state

    def class_mass(self, counts: np.ndarray, progress: float) -> np.ndarray:
        """Return each class's unnormalised probability. Every count is above 0."""
        raise NotImplementedError(f"{type(self).__name__} must define class_mass.")

    def class_probabilities(self, class_counts: Any, progress: float = 0.0) -> np.ndarray:
        """Return the fraction of the draws that each class gets.

        Parameters
        ----------
        class_counts : array-like or dict
            The number of rows in each class, in class order or by label.
        progress : float, default=0.0
            From 0 in the first epoch to 1 in the last.
        """
        classes, counts = check_counts(class_counts)
        check_number("progress", progress, 0, 1)
        present = counts > 0
        weights = np.zeros(len(counts))
        weights[present] = self._compute_class_weights(classes[present], counts[present], progress)
        return weights / weights.sum()

    def _compute_class_weights(
        self, classes: np.ndarray, counts: np.ndarray, progress: float
    ) -> np.ndarray:
        return self.class_mass(counts, progress)

    def plan(self, data: TrainingSet) -> Plan:
        """Return the draws for a training set. Override it to do more than weight classes."""
        y, rng = data.y, data.rng
        _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
        order = np.argsort(codes, kind="stable")
        starts = np.cumsum(counts) - counts

        def row_probabilities(progress: float) -> np.ndarray:
            return (self.class_probabilities(counts, progress) / counts)[codes]

        def draw(progress: float) -> np.ndarray:
            sizes = rng.multinomial(len(y), self.class_probabilities(counts, progress))
            drawn = np.repeat(np.arange(len(counts)), sizes)
            return rng.permutation(order[starts[drawn] + rng.integers(counts[drawn])])

        return Plan(row_probabilities, draw, len(y))

    def row_mass(self, tags: sparse.csr_array, progress: float) -> np.ndarray:
        """Return each row's unnormalised sampling weight, for an N×K matrix of tags.

        A tag is drawn by `class_mass`, then one of its rows. The rows with no tag
        count as one more tag.
        """
        pools = sparse.hstack([tags, sparse.csr_array(tags.sum(1)[:, None] == 0)])
        counts = pools.sum(0).astype(float)
        return pools @ (self.class_probabilities(counts, progress) / np.maximum(counts, 1))

    def plan_tags(self, data: TrainingSet) -> Plan:
        """As `plan`, for a matrix of tags."""
        n_rows = data.y.shape[0]

        def row_probabilities(progress: float) -> np.ndarray:
            weights = self.row_mass(data.y, progress)
            return weights / weights.sum()

        def draw(progress: float) -> np.ndarray:
            return data.rng.choice(n_rows, n_rows, p=row_probabilities(progress))

        return Plan(row_probabilities, draw, n_rows)

    def check_takes_tags(self, given: Any = None) -> None:
        """Raise unless the sampler supports multi-label y. `given` is its name in errors."""
        if not self.takes_tags:
            raise ValueError(
                f"sampler={self if given is None else given!r} needs one label per image. "
                "For multi-label y, use 'balanced', 'repeat_factor', 'sqrt' or 'progressive'."
            )

    def fit(self, X: Any, y: Any, **params: Any) -> Any:
        """Check the inputs."""
        if not is_multilabel_target(y):
            return super().fit(convert_from_polars(X), convert_from_polars(y), **params)
        self.fit_resample(X, y)
        return self

    def fit_resample(self, X: Any, y: Any, **params: Any) -> tuple[Any, Any]:
        """Return one epoch's rows of `X` and `y`, which holds labels or tags."""
        check_no_row_metadata(self)
        if not is_multilabel_target(y):
            return self._resample_labels(X, y, **params)
        check_consistent_length(X, y)
        rows = self.sample_indices_ = self._make_plan(y, 1).draw(1.0)
        X, y = (take_rows(part.tocsr() if sparse.issparse(part) else part, rows) for part in (X, y))
        return X, y

    def _resample_labels(self, X: Any, y: Any, **params: Any) -> tuple[Any, Any]:
        new_X, new_y = super().fit_resample(
            convert_from_polars(X), convert_from_polars(y), **params
        )
        if not (is_polars(X) or is_polars(y)):
            return new_X, new_y
        if hasattr(X, "columns"):
            validate_data(self, X, skip_check_array=True)
        rows = self.sample_indices_ if get_tags(self).sampler_tags.sample_indices else None
        return restore_polars(new_X, X, rows), restore_polars(new_y, y, rows)

    def _make_plan(self, y: Any, batch_size: int) -> Plan:
        if is_multilabel_target(y):
            self.check_takes_tags()
            tags = Tags.from_input(y, None, None)[0].matrix
            return self.plan_tags(self._make_training_set(tags, batch_size, self.own_rng()))
        return self.plan(self._make_training_set(check_target_type(y), batch_size, self.own_rng()))

    def batches(self, y: Any, batch_size: int, n_epochs: int = 1) -> "BatchSampler":
        """Return a `batch_sampler` for a DataLoader. Each pass is the next epoch.

        Parameters
        ----------
        y : array-like of shape (n_samples,)
            The labels or tags, in the data set's order.
        batch_size : int
            The rows in a batch.
        n_epochs : int, default=1
            The length of training, for samplers that change over it.
        """
        check_number("batch_size", batch_size, 1, integer=True)
        check_number("n_epochs", n_epochs, 1, integer=True)
        return BatchSampler(self._make_plan(y, batch_size), batch_size, n_epochs)

    def own_rng(self) -> np.random.Generator:
        """Return a generator seeded by `random_state`."""
        return np.random.default_rng(draw_seed(self.random_state))

    def _make_training_set(self, y: Any, batch_size: int, rng: np.random.Generator) -> TrainingSet:
        def read_rows() -> np.ndarray:
            raise ValueError(
                f"{self!r} synthesises images, so it cannot provide indices for a DataLoader. "
                "Call fit_resample(X, y) and load its result."
            )

        return TrainingSet(y, batch_size, rng, read_rows)

    def _check_X_y(self, X: Any, y: Any, accept_sparse: Any = None) -> tuple[Any, Any, bool]:
        y, one_hot = check_target_type(y, indicate_one_vs_all=True)
        check_consistent_length(X, y)
        if isinstance(X, list | tuple):
            # As objects, so that paths and images are returned unchanged.
            X = np.fromiter(X, dtype=object, count=len(X))
        elif sparse.issparse(X):
            X = X.tocsr()
        elif hasattr(X, "iloc") and X.ndim == 1:
            X = X.to_numpy()
        if X.ndim == 2:
            validate_data(self, X, skip_check_array=True)
        return X, y, one_hot

    def _fit_resample(self, X: Any, y: np.ndarray) -> tuple[Any, np.ndarray]:
        rows = self.sample_indices_ = self._draw_indices(y, self.own_rng())
        return take_rows(X, rows), y[rows]

    def _draw_indices(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.plan(self._make_training_set(y, len(y), rng)).draw(1.0)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.string = tags.input_tags.allow_nan = True
        tags.sampler_tags.sample_indices = True
        return tags


class BatchSampler:
    """A DataLoader's `batch_sampler`, from `Sampler.batches`. Each pass is one epoch.

    Parameters
    ----------
    plan : Plan
        Draws the rows of each epoch.
    batch_size : int
        The rows in a batch. The last batch may have fewer.
    n_epochs : int
        The length of training, for samplers that change over it.

    Examples
    --------
    >>> import torch
    >>> from torch.utils.data import DataLoader
    >>> from sklt.samplers import PowerSampler
    >>> batches = PowerSampler(q=0).batches([0] * 9 + [1], batch_size=4)
    >>> [len(batch) for batch in DataLoader(range(10), batch_sampler=batches)]
    [4, 4, 2]
    """

    def __init__(self, plan: Plan, batch_size: int, n_epochs: int) -> None:
        self._plan = plan
        self._batch_size = batch_size
        self._n_epochs = n_epochs
        self._epoch = 0

    def __len__(self) -> int:
        return -(-self._plan.epoch_size // self._batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        rows = self._plan.draw(compute_training_progress(self._epoch, self._n_epochs))
        self._epoch += 1
        for start in range(0, len(rows), self._batch_size):
            yield rows[start : start + self._batch_size].tolist()
