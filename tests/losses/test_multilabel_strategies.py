"""The losses and samplers for tags, against their formulas."""

import numpy as np
import pandas as pd
import pytest
import torch
from imblearn.pipeline import make_pipeline
from scipy import sparse
from scipy.special import expit

from sklt.losses import OHEM, Asymmetric, BinaryCrossEntropy, DistributionBalanced, SigmoidFocal
from sklt.samplers import (
    OverSampler,
    PowerSampler,
    ProgressiveSampler,
    RepeatFactorSampler,
    WeightedSampler,
)

from ..helpers.multilabel import TAGS, make_tagged_images, make_tagger, to_tag_lists

COUNTS, N = np.array([60, 20, 4]), 100
Z = np.array([[2.0, -1.0, 0.5], [-4.0, 0.3, -0.2], [1.0, 3.0, -6.0]])
T = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]])
P = expit(Z)


def compute_distribution_balanced_terms():
    with np.errstate(divide="ignore"):
        ratios = (1 / COUNTS) / (T / COUNTS).sum(1, keepdims=True)
    weights = np.where(T.any(1, keepdims=True), 0.1 + expit(10 * (ratios - 0.3)), 1)
    z = Z - 0.05 * np.log(N / COUNTS - 1) / 5
    p_true = np.where(T, expit(z), expit(-5 * z))
    return np.where(T, weights, weights / 5) * (1 - p_true) ** 2 * -np.log(p_true)


@pytest.mark.parametrize(
    ("loss", "terms"),
    [
        (BinaryCrossEntropy(), -np.where(T, (N / COUNTS - 1) * np.log(P), np.log(1 - P))),
        (SigmoidFocal(), -np.where(T, (1 - P) ** 2 * np.log(P), P**2 * np.log(1 - P))),
        (
            Asymmetric(),
            -np.where(T, (1 - P) * np.log(P), (m := (P - 0.05).clip(0)) ** 4 * np.log(1 - m)),
        ),
        (DistributionBalanced(), compute_distribution_balanced_terms()),
    ],
    ids=["bce", "focal", "asymmetric", "distribution_balanced"],
)
def test_loss_matches_formula_and_has_finite_gradients(loss, terms):
    criterion, y = loss.build(COUNTS, n_rows=N), torch.tensor(T)
    assert criterion(torch.tensor(Z), y).item() == pytest.approx(terms.sum(1).mean(), rel=1e-5)
    extreme = torch.tensor(1e4 * Z, dtype=torch.float32, requires_grad=True)
    criterion(extreme, y).backward()
    assert extreme.grad.isfinite().all()


def test_ohem_supports_multilabel_targets():
    model = make_tagger(loss=OHEM("asymmetric")).fit(*make_tagged_images())
    assert model.score(*make_tagged_images(seed=1)) > 0.95


# Six rows of the common tag alone, one of both, and three of none.
PATTERN = np.array([[1, 0]] * 6 + [[1, 1]] + [[0, 0]] * 3)
BALANCED = np.array([6 / 7, 1 / 7 + 1, 1]) / 3


@pytest.mark.parametrize(
    ("sampler", "fractions"),
    [
        (PowerSampler(q=1), [6, 1, 3]),
        (PowerSampler(q=0), BALANCED),
        (ProgressiveSampler(), BALANCED),
        (WeightedSampler(), BALANCED),
        (WeightedSampler(lambda tags: 1 + tags.sum(1)), [12, 3, 3]),
        (RepeatFactorSampler(), [6, 2, 3]),
        (RepeatFactorSampler(0.9), [6 * np.sqrt(9 / 7), 3, 3]),
    ],
)
def test_sampler_draws_expected_fractions(sampler, fractions):
    y = np.tile(PATTERN, (2000, 1))
    rows, drawn = sampler.set_params(random_state=0).fit_resample(np.arange(len(y)), y)
    assert (rows == sampler.sample_indices_).all() and (drawn == y[rows]).all()
    found = np.bincount(drawn.sum(1))[[1, 2, 0]] / len(y)
    np.testing.assert_allclose(found, np.divide(fractions, np.sum(fractions)), atol=0.012)


@pytest.mark.parametrize(
    "form", [sparse.csr_array, lambda y: pd.DataFrame(y, columns=TAGS), to_tag_lists, np.asarray]
)
def test_fit_resample_preserves_multilabel_container(form):
    X, Y = make_tagged_images()
    sampler = PowerSampler(q=0, random_state=0)
    new_X, new_y = sampler.fit_resample(X, form(Y))
    assert type(new_y) is type(form(Y)) and new_X.shape == X.shape
    assert np.concatenate(list(sampler.batches(form(Y), 32))).tolist() == [*sampler.sample_indices_]


def test_multilabel_sampler_works_in_pipeline():
    pipeline = make_pipeline(RepeatFactorSampler(random_state=0), make_tagger()).fit(
        *make_tagged_images()
    )
    assert pipeline.score(*make_tagged_images(seed=1)) > 0.95


def test_single_label_sampler_rejects_multilabel_targets():
    with pytest.raises(ValueError, match=r"OverSampler\(\) needs one label"):
        OverSampler().fit_resample(*make_tagged_images())
