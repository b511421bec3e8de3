"""Approximate nearest neighbours of images, by 6×6 sketches of their thumbnails."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dct
from scipy.spatial import KDTree
from sklearn.utils import gen_batches
from sklearn.utils.extmath import randomized_svd

from ._similarity import compute_contrast, compute_grey_level, to_luma_chroma, transform_images
from ._thumbnails import CHUNK_VALUES, ThumbnailReader

_SKETCH_SIDE = 6
_TREE_DIMENSIONS = 12
# The neighbours that an image is compared with in one round.
_CANDIDATE_COUNT = 4
# The largest distance between the sketches of near-duplicates, relative to their contrast.
_SKETCH_RADIUS = 0.1
# Among similar images, such as digits, a near-duplicate must be `_DENSITY_MARGIN` times nearer
# than the distinct image of rank `_DENSITY_RANK`, unless it is within one grey level.
_DENSITY_RANK, _DENSITY_MARGIN = 16, 3.0


class Sketches:
    """Each image's sketch, and its match radius and grey level as distances between sketches."""

    def __init__(self, reader: ThumbnailReader) -> None:
        heights, widths = reader.original_sizes.T
        self.log_aspects, self.is_square = np.log(widths / heights), len(set(reader.size)) == 1
        shape = (len(heights), reader.channels, _SKETCH_SIDE, _SKETCH_SIDE)
        self.values = torch.empty(shape, dtype=torch.float32)
        self.radii, self.grey_levels = np.empty((2, len(heights)))
        down, across = map(_create_downscaling_matrix, reader.size)
        for chunk in gen_batches(len(heights), reader.count_chunk_rows(reader.size)):
            rows = np.arange(chunk.start, chunk.stop)
            planes = to_luma_chroma(reader.read_images(rows, reader.size))
            level = compute_grey_level(planes)
            self.values[chunk] = ((planes @ across).mT @ down).mT
            contrast = compute_contrast(planes, level).numpy()
            self.radii[chunk] = _SKETCH_RADIUS * _SKETCH_SIDE * contrast
            self.grey_levels[chunk] = _SKETCH_SIDE * level.numpy()


def _create_downscaling_matrix(side: int) -> torch.Tensor:
    identity = torch.eye(side, dtype=torch.float32)[None, None]
    return F.interpolate(identity, (side, _SKETCH_SIDE), mode="bilinear", antialias=True)[0, 0]


def _compute_dihedral_invariants(sketches: torch.Tensor) -> torch.Tensor:
    """Return features that no flip or quarter turn changes, and that stretch no distance."""
    basis = torch.from_numpy(dct(np.eye(_SKETCH_SIDE, dtype=np.float32), norm="ortho"))
    # A flip only negates coefficients of the cosine transform, and a transposition swaps them.
    magnitudes = ((sketches @ basis).mT @ basis).abs_()
    larger, smaller = magnitudes.maximum(magnitudes.mT), magnitudes.minimum(magnitudes.mT)
    return larger.triu_().add_(smaller.tril_(-1))


class SketchIndex:
    """Finds the neighbours of an image; with `label_ids`, its flips and turns of equal label."""

    def __init__(self, sketches: Sketches, label_ids: np.ndarray | None = None) -> None:
        self._sketches, self._transforms = sketches, range(1)
        self._bound = 2 * _DENSITY_MARGIN * sketches.radii.max()
        # This coordinate ranks images of equal aspect ratio first.
        values, extras = sketches.values, [sketches.log_aspects * np.median(sketches.radii)]
        if label_ids is not None:
            self._transforms = range(1, 8 if sketches.is_square else 4)
            values = _compute_dihedral_invariants(values)
            # Other labels lie beyond the bound of every query.
            extras = [np.abs(extras[0]), label_ids * (100 * self._bound + 1)]
        features = values.flatten(1).numpy()
        sample = features[:: max(1, len(features) // 2000)].astype(np.float64)
        axes = randomized_svd(sample - sample.mean(0), _TREE_DIMENSIONS, random_state=0)[2]
        self._points = np.column_stack([features @ axes.T.astype(np.float32), *extras])

    def align_pairs(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's least sketch distance, and the transform of its second row."""
        distances = np.empty((len(pairs), len(self._transforms)), np.float32)
        step = max(1, CHUNK_VALUES // self._sketches.values[0].numel())
        for start in range(0, len(pairs), step):
            indices = torch.from_numpy(pairs[start : start + step])
            first, second = (self._sketches.values.index_select(0, i) for i in indices.T)
            for column, transform in enumerate(self._transforms):
                differences = (first - transform_images(second, transform)).flatten(1)
                distances[start : start + step, column] = differences.norm(dim=1).numpy()
        return distances.min(1), distances.argmin(1) + self._transforms.start

    def find_candidate_pairs(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return the distinct, sorted pairs of a row and a neighbour within both their radii."""
        # A coarse search still finds a duplicate, which is far nearer than the other images.
        lower_bounds, neighbours = self._query_neighbours(rows, candidates, _CANDIDATE_COUNT, 5)
        radii = self._sketches.radii
        # The margin covers the coordinate of the aspect ratio.
        is_near = lower_bounds <= radii[rows, None] + 0.05 * np.median(radii)
        indices, ranks = np.nonzero(is_near & (neighbours != rows[:, None]))
        pairs = np.column_stack([rows[indices], neighbours[indices, ranks]])
        pairs = pairs[self.align_pairs(pairs)[0] <= radii[pairs].min(1)]
        return np.unique(np.sort(pairs, axis=1), axis=0)

    def compute_density_limits(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return the maximum near-duplicate distance of each row, from the local density."""
        neighbours = self._query_neighbours(rows, candidates, _DENSITY_RANK, 2)[1]
        pairs = np.column_stack([rows.repeat(_DENSITY_RANK + 1), neighbours.ravel().clip(min=0)])
        distances = self.align_pairs(pairs)[0].reshape(neighbours.shape)
        distances[neighbours == rows[:, None]], distances[neighbours < 0] = 0, np.inf
        return np.maximum(distances.max(1) / _DENSITY_MARGIN, self._sketches.grey_levels[rows])

    def _query_neighbours(
        self, rows: np.ndarray, candidates: np.ndarray, count: int, eps: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return tree distances and indices of each row and its `count` nearest candidates.

        `rows` are a sorted subset of the sorted `candidates`. A missing neighbour is -1.
        """
        tree = KDTree(self._points[candidates], 32, balanced_tree=False)
        # In the order of the leaves, consecutive queries visit the same memory: twice as fast.
        order = np.argsort(np.argsort(tree.indices)[np.searchsorted(candidates, rows)])
        options = {"distance_upper_bound": self._bound, "workers": torch.get_num_threads()}
        distances, found = tree.query(self._points[rows[order]], count + 1, eps, **options)
        inverse = np.argsort(order)
        return distances[inverse], np.append(candidates, -1)[found[inverse]]
