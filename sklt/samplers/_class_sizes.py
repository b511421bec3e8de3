"""Samplers that over- or under-sample each class to a target size."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from imblearn.utils import check_sampling_strategy
from scipy import sparse

from .._utils.params import check_number, to_host
from .._utils.rows import split_rows_by_class
from ._base import Plan, Sampler, TrainingSet
from ._pool import make_pool_plan, make_synthetic_plan

# Values per chunk: small enough to stay in the CPU cache.
_CHUNK_VALUES = 2**17
_QUERY_CHUNK_ROWS = 256


class _ClassSizeSampler(Sampler):
    """A sampler whose class sizes come from imbalanced-learn's `sampling_strategy`."""

    depends_on_rows = False

    def __init__(self, sampling_strategy: Any = "auto", random_state: Any = None) -> None:
        self.sampling_strategy = sampling_strategy
        self.random_state = random_state

    def _get_class_quotas(self, y: np.ndarray) -> list[tuple[np.ndarray, int | None]]:
        """Return each class's rows, with how many to add or keep (None: untouched)."""
        quotas = check_sampling_strategy(self.sampling_strategy, y, self._sampling_type)
        classes, codes = np.unique(y, return_inverse=True)
        return [(rows, quotas.get(c)) for c, rows in zip(classes, split_rows_by_class(codes))]

    def _compute_class_weights(
        self, classes: np.ndarray, counts: np.ndarray, progress: float
    ) -> np.ndarray:
        y = np.repeat(classes, counts.astype(int))
        drawn = y[self._draw_indices(y, np.random.default_rng(0))]
        return np.bincount(np.searchsorted(classes, drawn), minlength=len(classes))

    def plan(self, data: TrainingSet) -> Plan:
        return make_pool_plan(self._draw_indices(data.y, data.rng), data)


class UnderSampler(_ClassSizeSampler):
    """Keep as many rows of each class as the rarest has, without replacement.

    Parameters
    ----------
    sampling_strategy : float, str, dict or callable, default="auto"
        Other class sizes, as in imbalanced-learn.
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    Examples
    --------
    >>> from sklt.samplers import UnderSampler
    >>> UnderSampler().fit_resample(["a.jpg", "b.jpg", "c.jpg"], ["cat", "cat", "lynx"])[1]
    ['cat', 'lynx']
    """

    _sampling_type = "under-sampling"

    def _draw_indices(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        quotas = self._get_class_quotas(y)
        kept = [rows if n is None else rng.choice(rows, n, replace=False) for rows, n in quotas]
        return np.concatenate(kept)


class _BaseOverSampler(_ClassSizeSampler):
    """An over-sampler: every row, then repeats, which a subclass may perturb."""

    _sampling_type = "over-sampling"

    @property
    def depends_on_rows(self) -> bool:  # type: ignore[override]
        return self._synthesizes_rows()

    def _synthesizes_rows(self) -> bool:
        return True

    def _make_synthesizer(
        self, X: np.ndarray, y: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> Callable[[np.ndarray, slice], np.ndarray]:
        """Return a function that turns the float copies of a slice of `parents` into new rows."""
        raise NotImplementedError

    def _draw_indices(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        copies = [rng.choice(rows, n) for rows, n in self._get_class_quotas(y) if n]
        return np.concatenate([np.arange(len(y)), *copies])

    def _oversample_rows(
        self, X: np.ndarray, y: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = self._draw_indices(y, rng)
        flat, parents = X.reshape(len(X), -1), rows[len(y) :]
        synthesize = self._make_synthesizer(flat, y, parents, rng)
        result = np.empty((len(rows), flat.shape[1]), dtype=X.dtype)
        result[: len(y)] = flat
        step = max(1, _CHUNK_VALUES // flat.shape[1])
        for start in range(0, len(parents), step):
            part = slice(start, start + step)
            # In floats, since differences of unsigned pixels wrap around.
            synthetic = synthesize(_convert_to_float(flat[parents[part]]), part)
            result[len(y) :][part] = synthetic if X.dtype.kind == "f" else np.rint(synthetic)
        return result.reshape(-1, *X.shape[1:]), y[rows]

    def plan(self, data: TrainingSet) -> Plan:
        if not self._synthesizes_rows():
            return super().plan(data)
        X, y = self._oversample_rows(data.read_rows(), data.y, data.rng)
        return make_synthetic_plan(X, y, data)

    def _fit_resample(self, X: Any, y: np.ndarray) -> tuple[Any, np.ndarray]:
        if not self._synthesizes_rows():
            return super()._fit_resample(X, y)
        pixels = X.toarray() if sparse.issparse(X) else np.asarray(to_host(X))
        if pixels.dtype == object and isinstance(pixels.flat[0], list | np.ndarray):
            pixels = np.array(pixels.tolist())
        if pixels.dtype.kind not in "biuf" or not np.isfinite(pixels.sum(dtype=np.float64)):
            raise ValueError(
                f"{self!r} synthesises images, so X must hold finite numbers, not paths, "
                "PIL images or NaN. Put sklt.preprocessing.ImageEmbedder or "
                "ImageFlattener before it, or use OverSampler()."
            )
        new_X, new_y = self._oversample_rows(pixels, y, self.own_rng())
        if isinstance(X, torch.Tensor):
            return torch.from_numpy(new_X), new_y
        return type(X)(new_X) if sparse.issparse(X) else new_X, new_y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        selects_rows = not self._synthesizes_rows()
        tags.input_tags.string = tags.input_tags.allow_nan = selects_rows
        tags.sampler_tags.sample_indices = selects_rows
        return tags


class OverSampler(_BaseOverSampler):
    """Repeat rows until each class is as large as the commonest.

    Parameters
    ----------
    noise : float, default=0.0
        The standard deviation of Gaussian noise on the copies, as a fraction of
        the range of the pixels; 0.05 is usual. Results are clipped to that range.
    sampling_strategy : float, str, dict or callable, default="auto"
        Other class sizes, as in imbalanced-learn.
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    Examples
    --------
    >>> from sklt.samplers import OverSampler
    >>> OverSampler().fit_resample(["a.jpg", "b.jpg", "c.jpg"], ["cat", "cat", "lynx"])
    (['a.jpg', 'b.jpg', 'c.jpg', 'c.jpg'], ['cat', 'cat', 'lynx', 'lynx'])
    """

    def __init__(
        self, noise: float = 0.0, sampling_strategy: Any = "auto", random_state: Any = None
    ) -> None:
        self.noise = noise
        self.sampling_strategy = sampling_strategy
        self.random_state = random_state

    def _synthesizes_rows(self) -> bool:
        return check_number("noise", self.noise, 0) > 0

    def _make_synthesizer(
        self, X: np.ndarray, y: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> Callable[[np.ndarray, slice], np.ndarray]:
        low, high = float(X.min()), float(X.max())

        def add_noise(copies: np.ndarray, part: slice) -> np.ndarray:
            noise = rng.standard_normal(copies.shape, dtype=np.float32)
            return np.clip(copies + self.noise * (high - low) * noise, low, high)

        return add_noise


class ImageSMOTE(_BaseOverSampler):
    """Make new images by interpolating between nearest neighbours of one class.

    Unlike imbalanced-learn's SMOTE, it takes images of any shape, does not overflow on
    unsigned integers, and works on classes too small for `k_neighbors`.

    Parameters
    ----------
    k_neighbors : int, default=5
        The neighbours to choose from; fewer in a small class. A single image is repeated.
    sampling_strategy : float, str, dict or callable, default="auto"
        Other class sizes, as in imbalanced-learn.
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    References
    ----------
    N. V. Chawla et al., "SMOTE: Synthetic Minority Over-sampling Technique", Journal of
    Artificial Intelligence Research 16, 2002.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.samplers import ImageSMOTE
    >>> images = np.arange(6 * 4 * 4, dtype=np.uint8).reshape(6, 4, 4)
    >>> ImageSMOTE().fit_resample(images, [0, 0, 0, 0, 1, 1])[0].shape
    (8, 4, 4)
    """

    def __init__(
        self, k_neighbors: int = 5, sampling_strategy: Any = "auto", random_state: Any = None
    ) -> None:
        self.k_neighbors = k_neighbors
        self.sampling_strategy = sampling_strategy
        self.random_state = random_state

    def _make_synthesizer(
        self, X: np.ndarray, y: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> Callable[[np.ndarray, slice], np.ndarray]:
        check_number("k_neighbors", self.k_neighbors, 1, integer=True)
        neighbors, start = parents.copy(), 0
        for rows, n in self._get_class_quotas(y):
            part = slice(start, start + (n or 0))
            start = part.stop
            k = min(self.k_neighbors, len(rows) - 1)
            if n and k:
                nearest = rows[_find_neighbors(_convert_to_float(X[rows]), k)]
                positions = np.searchsorted(rows, parents[part])
                neighbors[part] = nearest[positions, rng.integers(k, size=n)]
        steps = rng.random((len(parents), 1), dtype=np.float32)
        return lambda copies, part: copies + steps[part] * (X[neighbors[part]] - copies)


def _find_neighbors(X: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of each row's `k` nearest other rows."""
    # Not scikit-learn's NearestNeighbors: this runs once for each class, mostly on a few rows,
    # where its validation and thread pool set-up cost far more than the search.
    # Centred, or a large offset would swamp the distances in float32.
    points = torch.from_numpy((X - X.mean(0)).astype(np.float32, copy=False))
    squares, nearest = points.square().sum(1), []
    for start in range(0, len(X), _QUERY_CHUNK_ROWS):
        # Squared distances, less a term that is the same along each row.
        distances = squares.addmm(points[start : start + _QUERY_CHUNK_ROWS], points.T, alpha=-2)
        distances.diagonal(start).fill_(torch.inf)
        nearest.append(distances.topk(k, largest=False).indices)
    return torch.cat(nearest).numpy()


def _convert_to_float(values: np.ndarray) -> np.ndarray:
    return values.astype(np.result_type(values, np.float32), copy=False)
