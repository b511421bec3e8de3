"""Classifiers whose outputs a test controls, and Gaussian features for scikit-learn's."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator

from .drawings import make_labels


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """Its `X` is its probabilities."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        return np.asarray(X)


class GroupLeakDetector(ClassifierMixin, BaseEstimator):
    """Fails if it predicts for a group, the first column, that it trained on."""

    __metadata_request__fit = {"groups": True}

    def fit(self, X, y, groups=None):
        assert len(set(zip(groups, X[:, 0]))) == len(set(groups))
        self.classes_, self.seen_ = np.unique(y), set(X[:, 0])
        return self

    def predict_proba(self, X):
        assert not self.seen_ & set(X[:, 0])
        return np.full((len(X), len(self.classes_)), 1 / len(self.classes_))


def make_frozen_identity(n_classes=2):
    return FrozenEstimator(IdentityClassifier().fit(None, range(n_classes)))


def make_binary_probabilities(scores):
    return np.column_stack([1 - scores, scores])


def make_gaussian_classes(counts, seed=0):
    y = make_labels(counts)
    centres = np.random.default_rng(9).normal(size=(len(counts), 6))
    return centres[y] + np.random.default_rng(seed).normal(size=(len(y), 6)), y


class ColumnClassifier(ClassifierMixin, BaseEstimator):
    """Predicts one column of `X`, and records the row indices in the last column."""

    predicted_rows = []

    def __init__(self, column=0):
        self.column = column

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        self.predicted_rows.append(X[:, -1])
        return X[:, self.column]


def stack_predictions(*columns):
    return np.column_stack([*columns, np.arange(len(columns[0]))])
