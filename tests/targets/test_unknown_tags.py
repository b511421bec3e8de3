"""NaN in a multi-label `y` marks an unknown label."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, precision_score, recall_score
from sklearn.model_selection import cross_val_score

from sklt import LongTailImageTagger
from sklt._targets import Tags
from sklt._training.heads.out_of_fold import CrossFittedHead
from sklt._training.heads.solvers import solve_ridge
from sklt.backbones import Pretrained
from sklt.losses import OHEM, TAG_LOSSES, as_loss
from sklt.metrics import long_tail_report
from sklt.model_selection import TagKFold

from ..helpers.estimators import SMALL_PRETRAINED


def make_problem(n_rows, seed=0):
    """Return 4×4 images, labels with 40% of the cells hidden, and the true probabilities."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 256, (n_rows, 4, 4), dtype=np.uint8)
    probabilities = expit((X[:, :3].mean(2) - 127.5) / 20 + [0.5, -1, -2])
    y = (rng.random(probabilities.shape) < probabilities).astype(float)
    return X, np.where(rng.random(y.shape) < 0.4, np.nan, y), probabilities


def make_tagger(**params):
    defaults = {"max_epochs": 10, "cv": 2, "device": "cpu", "random_state": 0}
    return LongTailImageTagger(**{"backbone": "linear", **defaults, **params})


@pytest.mark.parametrize("params", [{}, {"cv": None}, {"cv": None, "sampler": "balanced"}], ids=str)
def test_hidden_labels_keep_probabilities_calibrated(params):
    (X, y, _), (X_test, _, expected) = make_problem(1500), make_problem(2000, seed=1)
    masked, zero_filled = (
        make_tagger(**params).fit(X, labels).predict_proba(X_test).mean(0) / expected.mean(0)
        for labels in (y, np.nan_to_num(y))
    )
    np.testing.assert_allclose(masked, 1, atol=0.15)
    assert (zero_filled < 0.75).all()


def test_closed_form_head_equals_ridge_on_known_rows():
    X, y, _ = make_problem(100)
    features, rows = torch.from_numpy(X.reshape(100, -1) / 255 - 0.5).float(), np.arange(20, 100)
    tags = Tags.from_input(y, None, None)[0]
    head = CrossFittedHead(features, tags, solve_ridge, [(rows, np.arange(20))])
    ((_, actual),) = head.iter_scores()
    inputs = np.column_stack([features, np.ones(100)])
    for tag, labels in enumerate(y.T):
        known = rows[~np.isnan(labels[rows])]
        expected = Ridge(fit_intercept=False).fit(inputs[known], labels[known]).predict(inputs[:20])
        np.testing.assert_allclose(actual[:, tag], expected, atol=1e-3)


def sum_bce(logits, y):
    return F.binary_cross_entropy_with_logits(logits, y, reduction="sum")


@pytest.mark.parametrize(
    "loss", [*TAG_LOSSES, OHEM("bce"), sum_bce, torch.nn.MSELoss(reduction="none")]
)
def test_unknown_label_has_no_loss_and_no_gradient(loss):
    criterion = as_loss(loss).build([60, 20, 4], n_rows=100)
    y = torch.tensor([[1, np.nan, 0], [np.nan, np.nan, np.nan], [0, 1, np.nan]])
    logits = torch.linspace(-1, 2, 9).reshape(3, 3).requires_grad_()
    value = criterion(logits, y)
    value.backward()
    assert (logits.grad[y.isnan()] == 0).all() and (logits.grad[~y.isnan()] != 0).all()
    assert value == criterion(logits + 5 * y.isnan(), y) and value < 50


@pytest.mark.parametrize(
    "convert",
    [
        sparse.csr_array,
        np.ndarray.tolist,
        lambda y: np.where(np.isnan(y), None, y).tolist(),
        lambda y: pd.DataFrame(y).astype("Int8"),
        lambda y: pd.DataFrame(y).astype("boolean"),
        lambda y: pl.DataFrame(y).fill_nan(None).cast(pl.Boolean),
    ],
)
def test_report_counts_only_known_labels(convert):
    _, y, probabilities = make_problem(200)
    predicted = probabilities > 0.4
    counts = {0: 90, 1: 40, 2: 9}
    actual = long_tail_report(convert(y), predicted, counts, y_proba=probabilities).per_class
    for tag, is_known in enumerate(~np.isnan(y).T):
        for name, score, outputs in [
            ("precision", precision_score, predicted),
            ("recall", recall_score, predicted),
            ("average_precision", average_precision_score, probabilities),
        ]:
            assert actual[name][tag] == pytest.approx(
                score(y[is_known, tag], outputs[is_known, tag])
            )


def test_score_validation_and_folds_accept_unknown_labels():
    X, y, _ = make_problem(200)
    y = np.column_stack([y, np.full(len(y), np.nan)])
    model = make_tagger(max_epochs=2, validation_fraction=0.2, sampler="repeat_factor").fit(X, y)
    scores = model.decision_function(X)
    assert np.isfinite(scores).all() and np.isfinite(model.history_[:, "valid_loss"]).all()
    expected = [
        average_precision_score(y[is_known, tag], scores[is_known, tag])
        for tag, is_known in enumerate(~np.isnan(y).T[:3])
    ]
    assert model.score(X, y) == pytest.approx(np.mean(expected))
    assert np.isfinite(cross_val_score(model.set_params(cv=None), X, y, cv=TagKFold(2))).all()


def test_pretrained_backbone_accepts_unknown_labels():
    X, y, _ = make_problem(60)
    model = make_tagger(backbone=Pretrained(SMALL_PRETRAINED), image_size=32, max_epochs=1)
    assert np.isfinite(model.fit(X, y).predict_proba(X)).all()


def test_nan_that_probably_means_absent_is_reported():
    X, y, _ = make_problem(60)
    with pytest.raises(ValueError, match="has NaN but no 0"):
        make_tagger().fit(X, np.where(y == 1, 1, np.nan))
    y[y[:, 1] == 0, 1] = np.nan
    with pytest.warns(UserWarning, match="only 1 and NaN for the tags 1"):
        make_tagger(max_epochs=1, cv=None).fit(X, y)
    with pytest.raises(ValueError, match="y_pred has NaN"):
        long_tail_report(y, y, {0: 9, 1: 5, 2: 3})
