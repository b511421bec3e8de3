"""Synthetic features, and classifiers that take them as those of a pretrained network."""

import numpy as np
import torch

from sklt.backbones import Backbone, Encoder, Pretrained

from .drawings import make_labels
from .estimators import make_linear_classifier


class PrecomputedFeatures(Backbone):
    """Takes its rows as the features of a frozen, pretrained network."""

    pretrained = frozen = takes_features = True
    head_gain, largest_side = Pretrained.head_gain, 1000

    def __init__(self, part_count=1):
        self.part_count = part_count

    def build(self, shape, sample):
        encoder = Encoder(torch.nn.Flatten(), torch.zeros(1), torch.ones(1), int(np.prod(shape)))
        encoder.part_sizes = (encoder.n_features // self.part_count,) * self.part_count
        return encoder

    def recipe(self, n_rows, given):
        return Pretrained().recipe(n_rows, given)


def make_linear_probe(part_count=1, **params):
    return make_linear_classifier(
        backbone=PrecomputedFeatures(part_count), max_epochs="auto", **params
    )


def make_features(counts, seed=0, noise=1.5):
    """Return a cloud round one random point for each class, in 128 dimensions."""
    y = make_labels(counts)
    centres = np.random.default_rng(99).normal(size=(len(counts), 128))
    return centres[y] + np.random.default_rng(seed).normal(0, noise, (len(y), 128)), y
