"""Synthetic multi-label images, and a factory of small taggers."""

import numpy as np

from sklt import LongTailImageTagger

TAGS = ["cloud", "road", "ship"]


def make_tagged_images(n=120, shares=(0.6, 0.25, 0.08), channels=3, noise=20, seed=0):
    """Return 8×8 images, in which tag `k` brightens row `2k` and the next, and N×K tags."""
    rng = np.random.default_rng(seed)
    Y = np.column_stack([rng.permutation(n) < round(frequency * n) for frequency in shares])
    X = rng.normal(80, noise, (n, 8, 8, channels))
    X[:, : 2 * len(shares)] += 70 * Y.repeat(2, 1)[:, :, None, None]
    return X.clip(0, 255).astype(np.uint8), Y.astype(int)


def to_tag_lists(Y):
    return [[tag for tag, is_present in zip(TAGS, row) if is_present] for row in Y]


def make_tagger(**params):
    defaults = {"backbone": "linear", "max_epochs": 6, "cv": 2, "device": "cpu", "random_state": 0}
    return LongTailImageTagger(**defaults | params)
