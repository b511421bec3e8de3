"""Near-duplicates: images that are identical, re-encoded, resized, or differ by sensor noise.

Each image is downscaled to a thumbnail, which evens out compression and resizing. A k-d tree on
coarse sketches of the thumbnails proposes a few neighbours for each, and only those pairs are
compared in full. Matching images are merged into one representative, and the search repeats
among the representatives. Any number of versions thus merge in a few rounds, but a slow drift
does not chain: its representatives soon differ too much to match.

A second search, among the representatives of each label, merges flipped and rotated images.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._cache import Cache
from .._utils.rows import factorize
from ._sketches import Sketches, SketchIndex
from ._source import ImageSource
from ._thumbnails import ThumbnailReader


def find_duplicates(
    source: ImageSource, cache: Cache | None = None, labels: Any = None
) -> np.ndarray:
    """Return an id for each image, from 0 in order of appearance, equal among near-duplicates.

    Flips and quarter turns match only if there are `labels`, and between equal ones.
    """
    return _compute_duplicate_ids([source], cache, [labels])


def match_duplicates(
    source: ImageSource, other: ImageSource, cache: Cache | None, labels: Any, other_labels: Any
) -> np.ndarray:
    """Return, for each image of `source`, its first near-duplicate in `other`, or -1."""
    ids = _compute_duplicate_ids([other, source], cache, [other_labels, labels])
    first_rows = find_first_rows(ids)[len(other) :]
    return np.where(first_rows < len(other), first_rows, -1)


def _compute_duplicate_ids(
    sources: Sequence[ImageSource], cache: Cache | None, labels: list[Any]
) -> np.ndarray:
    if any(source.kind == "features" for source in sources):
        return factorize(digest for source in sources for digest in source.get_digests())
    reader = ThumbnailReader(sources, cache)
    sketches = Sketches(reader)
    parents = _find_identical_rows(reader, sketches)
    _merge_duplicates(parents, reader, SketchIndex(sketches))
    if all(part is not None for part in labels):
        label_ids = factorize(label for part in labels for label in _to_hashable_rows(part))
        _merge_duplicates(parents, reader, SketchIndex(sketches, label_ids))
    return np.unique(find_first_rows(_find_roots(parents)), return_inverse=True)[1]


def _to_hashable_rows(labels: Any) -> list[Any]:
    values = np.asarray(labels)
    # As text, the unknown entries (NaN) of a multi-label matrix equal each other.
    return values.tolist() if values.ndim == 1 else list(map(str, values.astype(float).tolist()))


def find_first_rows(ids: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row with its id."""
    _, first_rows, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return first_rows[inverse]


def _find_identical_rows(reader: ThumbnailReader, sketches: Sketches) -> np.ndarray:
    """Return, for each row, the first row with the same content."""
    checksums = find_first_rows(sketches.values.flatten(1).numpy().sum(1, dtype=np.float64))
    repeated = np.flatnonzero(np.bincount(checksums)[checksums] > 1)
    first_rows = np.arange(len(checksums))
    first_rows[repeated] = repeated[find_first_rows(factorize(reader.get_digests(repeated)))]
    return first_rows


def _merge_duplicates(parents: np.ndarray, reader: ThumbnailReader, index: SketchIndex) -> None:
    """Attach the roots in `parents` to their near-duplicates among the other roots."""
    rows = representatives = active = np.flatnonzero(parents == np.arange(len(parents)))
    while len(active):
        pairs = index.find_candidate_pairs(active, representatives)
        pairs = pairs[reader.compare_thumbnails(pairs, index.align_pairs(pairs)[1])]
        _merge_neighbours(parents, pairs)
        representatives = representatives[parents[representatives] == representatives]
        active = representatives[np.isin(representatives, pairs)]

    # The density of distinct images is known only once the versions of each are merged.
    merged = rows[parents[rows] != rows]
    if not len(merged):
        return
    roots, root_indices = np.unique(_find_roots(parents)[merged], return_inverse=True)
    pairs = np.column_stack([parents[merged], merged])
    distances, transforms = index.align_pairs(pairs)
    is_kept = distances <= index.compute_density_limits(roots, representatives)[root_indices]
    is_kept[is_kept] = reader.compare_details(pairs[is_kept], transforms[is_kept])
    parents[merged[~is_kept]] = merged[~is_kept]


def _merge_neighbours(parents: np.ndarray, pairs: np.ndarray) -> None:
    """Attach rows to a matching neighbour in `parents`, never through an intermediate row."""
    edges = np.concatenate([pairs, pairs[:, ::-1]])
    # The row with the most matches is the most typical version, so it represents the others.
    degrees = np.bincount(edges[:, 0])[edges[:, 0]]
    centres = set()
    for centre, row in edges[np.lexsort((edges[:, 0], -degrees))].tolist():
        if parents[centre] == centre and parents[row] == row and row not in centres:
            parents[row] = centre
            centres.add(centre)


def _find_roots(parents: np.ndarray) -> np.ndarray:
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return parents
