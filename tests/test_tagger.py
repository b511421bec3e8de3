"""Several tags an image, through the estimator."""

import ast
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from imblearn.over_sampling import SMOTE
from scipy import sparse
from sklearn.metrics import average_precision_score, f1_score
from skorch.callbacks import Callback

import sklt
from sklt.augment import TailMix
from sklt.backbones import FastNet, Pretrained
from sklt.losses import OHEM, TAG_LOSSES
from sklt.metrics import long_tail_report

from .helpers.estimators import (
    SMALL_PRETRAINED,
    BatchRecorder,
    FailOnTrainBegin,
    have_same_probabilities,
    make_linear_classifier,
)
from .helpers.multilabel import TAGS, make_tagged_images, make_tagger, to_tag_lists

X, Y = make_tagged_images()
X_TEST, Y_TEST = make_tagged_images(200, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return make_tagger().fit(X, to_tag_lists(Y))


def test_output_shapes_and_types(fitted):
    probabilities, predicted = fitted.predict_proba(X_TEST), fitted.predict(X_TEST)
    assert fitted.classes_.tolist() == TAGS and fitted.class_counts_.tolist() == [72, 30, 10]
    assert (predicted == (probabilities >= fitted.thresholds_)).all()
    assert fitted.predict_tags(X_TEST) == to_tag_lists(predicted)
    assert f1_score(Y_TEST, predicted, average="macro") > 0.95
    np.testing.assert_allclose(fitted.net_.predict_proba(X_TEST), probabilities, atol=1e-4)
    assert (fitted.net_.predict(X_TEST) == predicted).all()


def test_score_is_macro_average_precision(fitted):
    noisy, weights = make_tagged_images(200, noise=400, seed=1)[0], np.arange(200) % 3
    noisy[100:] = noisy[:100]
    logits = fitted.decision_function(noisy)
    expected = average_precision_score(Y_TEST, logits, sample_weight=weights)
    shuffled = pd.DataFrame(Y_TEST, columns=TAGS)[TAGS[::-1]]
    for y in (Y_TEST, to_tag_lists(Y_TEST), shuffled):
        assert fitted.score(noisy, y, weights) == pytest.approx(expected)
    unseen = [
        [*tags, "pier"] if row < 50 else tags for row, tags in enumerate(to_tag_lists(Y_TEST))
    ]
    assert fitted.score(X_TEST, unseen) == pytest.approx((3 + 0.25) / 4, abs=0.01)


@pytest.mark.parametrize(
    "y",
    [
        Y.astype(bool),
        Y.tolist(),
        torch.tensor(Y).float(),
        sparse.coo_matrix(Y),
        pd.DataFrame(Y, columns=TAGS).astype("boolean"),
        pd.DataFrame(Y, columns=TAGS).astype(pd.SparseDtype(int, 0)),
        pd.Series([set(tags) for tags in to_tag_lists(Y)], index=np.arange(120)[::-1]),
        [np.flatnonzero(row) for row in Y],
    ],
    ids=["bool", "nested", "tensor", "sparse", "frame", "sparse frame", "sets", "numbers"],
)
def test_every_form_of_tags_gives_one_model(fitted, y):
    assert have_same_probabilities(make_tagger().fit(X, y), fitted, X_TEST)


@pytest.mark.parametrize(
    "y",
    [
        Y.astype(str),
        Y.astype(bytes),
        Y.astype(str).tolist(),
        Y.astype(float).astype(str).astype(object),
        pd.DataFrame(Y.astype(bool), columns=TAGS).astype(str),
        pl.DataFrame(Y.astype(str), schema=TAGS),
        pl.Series(to_tag_lists(Y)),
    ],
    ids=["str", "bytes", "nested", "object", "pandas", "polars", "polars lists"],
)
def test_string_matrices_and_polars_are_read_as_tags(fitted, y):
    assert fitted.score(X, y) == fitted.score(X, Y)
    assert long_tail_report(y, Y, fitted).summary["f1"] == 1


def test_frame_columns_match_tag_ids_by_name():
    frame, ids = pd.DataFrame(Y), [np.flatnonzero(row).tolist() for row in Y]
    reordered = frame[[2, 0, 1]]
    model = make_tagger(cv=None).fit(X, ids, X_val=X_TEST, y_val=pd.DataFrame(Y_TEST)[[2, 0, 1]])
    assert model.history_[-1, "valid_average_precision"] > 0.95
    for y in (reordered, reordered.rename(columns=str), frame.set_axis(TAGS, axis=1)):
        assert model.score(X, y) == model.score(X, ids)
    summary = long_tail_report(reordered, frame[[1, 2, 0]], model, y_proba=reordered).summary
    assert summary["f1"] == summary["average_precision"] == 1
    with pytest.raises(ValueError, match="columns 1, 2, 3, but the tags are 0 to 2"):
        model.score(X, frame.set_axis([1, 2, 3], axis=1))


@pytest.mark.parametrize(
    "join",
    ["|".join, ", ".join, ";".join, " ".join, str, lambda tags: ["|".join(tags)] if tags else []],
    ids=["pipe", "comma", "semicolon", "space", "repr", "nested"],
)
def test_advice_for_delimited_strings_recovers_the_tags(join):
    y = [join(tags) for tags in to_tag_lists(Y)]
    with pytest.raises(ValueError, match="list of tags") as error:
        make_tagger(callbacks=[FailOnTrainBegin()]).fit(X, y)
    expression = re.search(r"Pass (\[.*\]), after", str(error.value))[1]
    assert eval(expression, {"y": y, "ast": ast}) == to_tag_lists(Y)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["haze primary"] * 120, r"'haze primary'.*\.split\(\)"),
        (pd.Series([np.nan] + ["haze primary"] * 119), r"\.split\(\)"),
        (pd.DataFrame({"tags": ["haze primary"] * 120}), r"\.split\(\)"),
        (np.array(["haze primary"] * 120), r"\.split\(\)"),
        (np.where(Y, "present", "absent"), "holds '.*sent'"),
        (np.where(Y, "?", "0").tolist(), r"holds '\?'"),
        (Y[:, 0], "LongTailImageClassifier"),
        ([None] + [["haze"]] * 119, "empty list"),
        ([[""]] + [["haze"]] * 119, "blank"),
        (2 * Y - 1, "holds -1"),
        (np.where(Y, 1, np.nan), "has NaN but no 0"),
        (pd.DataFrame(Y).assign(file="a.jpg"), "holds 'a.jpg'"),
        (pd.DataFrame(Y, columns=list("aab")), "several columns"),
        (0 * Y, "No image"),
        ([[]] * 120, "No image"),
        (Y[1:], "119 rows"),
    ],
)
def test_bad_tags_are_refused_before_training(y, message):
    with pytest.raises(ValueError, match=message):
        make_tagger(callbacks=[FailOnTrainBegin()]).fit(X, y)


@pytest.mark.parametrize("y", [Y, sparse.csr_array(Y), to_tag_lists(Y), pd.Series(to_tag_lists(Y))])
def test_classifier_error_names_tagger(y):
    with pytest.raises(ValueError, match="LongTailImageTagger"):
        make_linear_classifier().fit(X, y)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"loss": "balanced_softmax"}, "'balanced_softmax' needs one label"),
        ({"loss": OHEM()}, "OHEM.* needs one label"),
        ({"loss": torch.nn.CrossEntropyLoss()}, "CrossEntropyLoss.* needs one label"),
        ({"sampler": "emsgd"}, "'emsgd' needs one label"),
        ({"sampler": SMOTE()}, "SMOTE.* needs one label"),
        ({"threshold": {"boat": 0.3}}, "unknown tags 'boat'"),
        ({"threshold": 2}, "threshold must be"),
        ({"cv": 1}, "cv must be"),
    ],
)
def test_bad_settings_are_refused_by_name(params, message):
    with pytest.raises(ValueError, match=message):
        make_tagger(callbacks=[FailOnTrainBegin()], **params).fit(X, to_tag_lists(Y))


@pytest.mark.parametrize(
    ("make_estimator", "y", "params", "offered", "omitted"),
    [
        (make_linear_classifier, Y[:, 0], {"loss": "asymetric"}, "ldam", "'asymmetric'"),
        (make_linear_classifier, Y[:, 0], {"loss": OHEM(loss="asymetric")}, "ldam", "'asymmetric'"),
        (make_tagger, Y, {"loss": "lda"}, "asymmetric", "ldam"),
        (make_tagger, Y, {"sampler": "smot"}, "repeat_factor", "smote"),
    ],
)
def test_unknown_name_lists_only_accepted_names(make_estimator, y, params, offered, omitted):
    with pytest.raises(ValueError, match=f"Unknown .*{offered}") as error:
        make_estimator(**params).fit(X, y)
    assert omitted not in str(error.value)


def test_the_classifier_refuses_a_loss_for_tags():
    with pytest.raises(ValueError, match=r"'asymmetric'.*LongTailImageTagger"):
        make_linear_classifier(loss="asymmetric").fit(X, Y[:, 0])


def test_tags_on_one_image_on_all_and_on_none():
    y = np.column_stack([Y, np.arange(120) == 0, np.ones(120), np.zeros(120)])
    model = make_tagger(validation_fraction=0.3, sampler="balanced").fit(X, y)
    assert model.class_counts_[3] == 1 and np.isfinite(model.predict_proba(X_TEST)).all()
    np.testing.assert_allclose(model.predict(X_TEST).mean(0)[3:], [0, 1, 0], atol=0.02)


@pytest.mark.parametrize("n_tags", [1, 2])
def test_fit_with_one_or_two_tags(n_tags):
    model = make_tagger().fit(X, Y[:, :n_tags])
    assert (model.predict(X_TEST) == Y_TEST[:, :n_tags]).mean() > 0.98


@pytest.mark.parametrize("sampler", [None, "balanced", "repeat_factor"])
@pytest.mark.parametrize("loss", TAG_LOSSES)
def test_any_sampler_and_loss_give_the_tags_frequencies(sampler, loss):
    model = make_tagger(sampler=sampler, loss=loss).fit(*make_tagged_images(300, noise=300))
    noisy, truth = make_tagged_images(600, noise=300, seed=1)
    np.testing.assert_allclose(model.predict_proba(noisy).mean(0), truth.mean(0), atol=0.06)
    assert model.score(noisy, truth) > 0.45


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"sampler": "balanced"},
        {"sampler": "progressive", "loss": torch.nn.BCEWithLogitsLoss()},
        {"sampler": "sqrt", "augment": TailMix()},
    ],
    ids=str,
)
def test_the_imbalance_is_corrected_once_without_any_calibration(params):
    """Blank images leave only the prior to learn."""
    blank = np.zeros((300, 4, 4))
    with pytest.warns(UserWarning, match="same image"):
        model = make_tagger(cv=None, max_epochs=30, **params).fit(blank, make_tagged_images(300)[1])
    np.testing.assert_allclose(model.predict_proba(blank[:1])[0], [0.6, 0.25, 0.08], rtol=0.2)
    assert (model.thresholds_ == 0.5).all()


def test_thresholds_do_not_come_from_memorised_rows():
    """The tags are random, so held-out rows show that the model's confidence is empty."""
    noise = np.random.default_rng(0).normal(size=(240, 400))
    params = {"max_epochs": 30, "lr": 0.1}
    assert (
        make_tagger(cv=None, **params).fit(noise[:120], Y).predict_proba(noise[120:]).std(0)[0]
        > 0.3
    )
    model = make_tagger(**params).fit(noise[:120], Y)
    assert model.predict_proba(noise[120:]).std(0).max() < 0.15
    assert model.predict(noise[120:])[:, 0].mean() > 0.9


def test_a_rare_tag_gets_a_lower_threshold(fitted):
    assert fitted.thresholds_[2] < 0.3 < fitted.thresholds_[0]


def test_threshold_overrides(fitted):
    model = make_tagger(threshold={"ship": 0.01}).fit(X, to_tag_lists(Y))
    assert model.thresholds_.tolist() == [*fitted.thresholds_[:2], 0.01]


@pytest.mark.parametrize("channels", [4, 13])
def test_satellite_bands_from_scratch(channels):
    rng = np.random.default_rng(0)
    bands = rng.normal(3000, 300, (120, 16, 16, channels))
    bands[..., -3:] += 1500 * Y[:, None, None]
    model = make_tagger(backbone=FastNet(0.25), augment="dihedral", max_epochs=10)
    model.fit(bands[:90].astype(np.uint16), Y[:90])
    assert model.score(bands[90:].astype(np.uint16), Y[90:]) > 0.9


@pytest.mark.parametrize("finetune", ["auto", "last"])
def test_a_pretrained_backbone(finetune):
    y = np.column_stack([Y, np.arange(120) == 0, np.ones(120)])
    backbone = Pretrained(SMALL_PRETRAINED, finetune)
    model = make_tagger(backbone=backbone, image_size=32, max_epochs=1).fit(X, y)
    assert average_precision_score(Y_TEST, model.predict_proba(X_TEST)[:, :3]) > 0.8
    np.testing.assert_allclose(model.predict(X_TEST).mean(0)[3:], [0, 1], atol=0.03)


def test_an_augmented_frozen_backbone_takes_images_with_no_tag():
    assert not Y.any(1).all()
    backbone = Pretrained(SMALL_PRETRAINED)
    model = make_tagger(backbone=backbone, augment="dihedral", image_size=32, max_epochs=1, cv=None)
    assert np.isfinite(model.fit(X, Y).score_samples(X[:5])).all()


def test_validation_and_callbacks_see_only_the_model_that_is_kept():
    recorder = BatchRecorder()
    model = make_tagger(callbacks=[recorder], early_stopping=2, sampler="balanced")
    model.fit(X, to_tag_lists(Y), X_val=X_TEST, y_val=to_tag_lists(Y_TEST))
    best = max(model.history_[:, "valid_average_precision"])
    assert model.score(X_TEST, Y_TEST) == pytest.approx(best)
    assert sum(len(y) for _, y in recorder.train_) == 120 * len(model.history_)


def test_a_row_of_weight_zero_is_removed():
    weights = np.arange(120) < 100
    assert have_same_probabilities(
        make_tagger().fit(X, Y, weights), make_tagger().fit(X[:100], Y[:100]), X_TEST
    )


def test_saving(fitted, tmp_path):
    fitted.save(tmp_path / "tagger.sklt")
    for copy in (sklt.load(tmp_path / "tagger.sklt"), pickle.loads(pickle.dumps(fitted))):
        assert (
            have_same_probabilities(copy, fitted, X_TEST)
            and (copy.thresholds_ == fitted.thresholds_).all()
        )
        assert copy.predict_tags(X_TEST) == fitted.predict_tags(X_TEST)
    module = fitted.as_torch_module()(torch.from_numpy(X_TEST))
    np.testing.assert_allclose(module, fitted.predict_proba(X_TEST), atol=1e-4)


def test_export(fitted, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    fitted.export(tmp_path / "tagger.onnx")
    session = runtime.InferenceSession(tmp_path / "tagger.onnx")
    probabilities, selected = session.run(["probabilities", "selected"], {"pixels": X_TEST})
    np.testing.assert_allclose(probabilities, fitted.predict_proba(X_TEST), atol=1e-4)
    assert (selected == fitted.predict(X_TEST)).all()


def test_score_samples_is_low_out_of_distribution(fitted):
    known = fitted.score_samples(X_TEST[Y_TEST.any(1)])
    assert fitted.score_samples(X_TEST.transpose(0, 2, 1, 3)).mean() < known.mean()


class Interrupt(Callback):
    armed = False

    def on_epoch_begin(self, net, **kwargs):
        if Interrupt.armed and len(net.history) == 4:
            Interrupt.armed = False
            raise KeyboardInterrupt
        Interrupt.epochs.append(len(net.history))


def test_a_fit_resumes(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(Interrupt, "epochs", [], raising=False)
    monkeypatch.setattr(Interrupt, "armed", True)
    model = make_tagger(checkpoint=tmp_path, callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert have_same_probabilities(model.fit(X, Y), fitted, X_TEST, atol=1e-6)
    assert Interrupt.epochs == [1, 2, 3, 4, 5, 6]
