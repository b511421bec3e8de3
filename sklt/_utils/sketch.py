"""A bottom-k sketch of content hashes, which recognises training images without storing them."""

import numpy as np

_MAX_SKETCH_SIZE = 2**14
# Long enough that no two images collide, and short enough to be exact in any JSON reader.
_HASH_BYTES = 6


def truncate_digests(digests: list[bytes]) -> np.ndarray:
    """Return the leading bytes of each digest as an integer."""
    return np.array([int.from_bytes(digest[:_HASH_BYTES]) for digest in digests], dtype=np.int64)


def compute_sketch(digests: list[bytes]) -> np.ndarray:
    """Return the smallest distinct hashes: a uniform sample that ignores the order of the rows."""
    return np.unique(truncate_digests(digests))[:_MAX_SKETCH_SIZE].copy()


def query_sketch(sketch: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which `hashes` are in `sketch`, and for which of them that answer is conclusive."""
    is_complete = len(sketch) < _MAX_SKETCH_SIZE
    return np.isin(hashes, sketch), is_complete | (hashes <= sketch[-1])
