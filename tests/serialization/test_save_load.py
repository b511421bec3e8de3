import json
import os
import pickle
import struct
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from imblearn.over_sampling import SMOTE
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression

import sklt
from sklt import BalancedEnsembleClassifier
from sklt.augment import AUGMENTATIONS, Blur
from sklt.backbones import Pretrained
from sklt.conformal import ConformalClassifier
from sklt.losses import LOSSES, OHEM, Focal
from sklt.rebalance import REBALANCERS
from sklt.samplers import SAMPLERS, WeightedSampler

from ..helpers.drawings import make_patterns
from ..helpers.estimators import (
    BatchRecorder,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
    save_random_weights,
)
from ..helpers.saved_files import FORMATS, write_modified_copy


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.sklt"


@pytest.mark.parametrize(
    "params",
    [
        {parameter: make()}
        for parameter, table in [
            ("sampler", SAMPLERS),
            ("loss", LOSSES),
            ("augment", AUGMENTATIONS),
            ("rebalance", REBALANCERS),
        ]
        for make in table.values()
    ]
    + [{"backbone": name} for name in ("fastnet", "resnet18", "resnet32", "lenet5", "smallcnn")]
    + [
        {"loss": OHEM(Focal(alpha={0: 1, 1: 2, 2: 3})), "sampler": SMOTE(k_neighbors=2)},
        {"sampler": WeightedSampler(np.ones(88)), "augment": [Blur((0.2, 0.4)), "mixup"]},
        {"optimizer": torch.optim.NAdam, "target_prior": {0: 1, 1: 0, 2: 2}, "image_size": (6, 7)},
        {"loss": "ldam", "rebalance": "lws", "early_stopping": True},
    ],
    ids=str,
)
def test_built_in_strategy_round_trips(file, train, params, device):
    clf = (
        make_linear_classifier(max_epochs=1, device=device, **params).fit(*train).calibrate(*train)
    )
    clf.save(file)
    loaded = sklt.load(file)
    assert have_same_probabilities(loaded, clf, train[0])
    np.testing.assert_array_equal(loaded.score_samples(train[0]), clf.score_samples(train[0]))
    assert (repr(loaded), repr(loaded.recipe_)) == (repr(clf), repr(clf.recipe_))
    assert loaded.history_[:, "train_loss"] == clf.history_[:, "train_loss"]
    np.testing.assert_array_equal(loaded.prior_, clf.prior_)
    np.testing.assert_array_equal(loaded.class_counts_, clf.class_counts_)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([True, False, False]),
        np.array(["<b>", "猫", "a"]),
        np.array(["x", "y", "z"], dtype=object),
        np.array([-1, 7, 100], dtype=np.int16),
    ],
)
def test_labels_and_feature_names_round_trip(file, train, labels):
    X = pd.DataFrame(train[0].reshape(88, -1)).add_prefix("pixel")
    clf = make_linear_classifier(image_shape=(8, 8, 3)).fit(X, labels[train[1]])
    clf.save(file)
    np.testing.assert_array_equal(sklt.load(file).predict(X), clf.predict(X), strict=True)
    with pytest.raises(ValueError, match="feature names"):
        sklt.load(file).predict(X.iloc[:, ::-1])


def test_save_writes_fitted_params(file, train, tmp_path):
    clf = make_tiny_classifier(loss=Focal(), callbacks=[BatchRecorder()], memory=tmp_path).fit(
        *train
    )
    clf.set_params(backbone="linear", loss__gamma=9, target_prior="uniform").save(file)
    loaded = sklt.load(file, device="cpu")
    assert have_same_probabilities(loaded, clf, train[0])
    assert (loaded.loss.gamma, loaded.target_prior, loaded.memory) == (2, "uniform", None)
    with pytest.raises(NotFittedError):
        make_tiny_classifier().save(file)


def test_ensemble_round_trips(file, train):
    ensemble = BalancedEnsembleClassifier(make_tiny_classifier(max_epochs=1), 11, "weighted").fit(
        *train
    )
    ensemble.save(file)
    assert have_same_probabilities(sklt.load(file), ensemble, train[0])
    assert repr(sklt.load(file)) == repr(ensemble)


@pytest.mark.parametrize(
    "model",
    [
        make_linear_classifier(backbone=torch.nn.Flatten(), image_shape=(8, 8, 3)),
        make_linear_classifier(loss=torch.nn.CrossEntropyLoss()),
        BalancedEnsembleClassifier(LogisticRegression()),
    ],
)
def test_save_of_custom_code_raises_and_suggests_pickle(file, train, model):
    X, y = train[0].reshape(88, -1) / 255, train[1]
    file.write_text("earlier")
    with pytest.raises(ValueError, match="pickle"):
        model.fit(X, y).save(file)
    assert file.read_text() == "earlier"
    assert have_same_probabilities(pickle.loads(pickle.dumps(model)), model, X)
    joblib.dump(model, file)
    assert have_same_probabilities(joblib.load(file), model, X)


def test_failed_write_preserves_existing_file(file, train, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    file.write_text("earlier")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        make_linear_classifier().fit(*train).save(file)
    assert [path.read_text() for path in file.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize("saved", sorted(FORMATS.glob("*.sklt")), ids=lambda path: path.name)
def test_released_format_loads_with_expected_outputs(saved):
    expected = np.load(saved.with_suffix(".npz"))
    model = sklt.load(saved, device="cpu")
    np.testing.assert_allclose(model.predict_proba(expected["X"]), expected["proba"], atol=1e-4)
    assert model.classes_.tolist() == expected["classes"].tolist()
    methods = {"familiarity": "score_samples", "predicted": "predict", "sets": "predict_set"}
    for key in expected.keys() - {"X", "proba", "classes"}:
        actual = getattr(model, methods[key])(expected["X"])
        np.testing.assert_allclose(actual, expected[key], atol=1e-3, err_msg=key)


@pytest.mark.parametrize(
    ("wrap", "path_type", "parameter"),
    [
        (lambda clf: clf, Path, "backbone__weights"),
        (lambda clf: BalancedEnsembleClassifier(clf, 2), str, "estimator__backbone__weights"),
        (lambda clf: ConformalClassifier(clf, 0.5, cv=2), str, "estimator__backbone__weights"),
    ],
    ids=["classifier", "ensemble", "conformal"],
)
def test_saved_file_omits_local_paths(file, train, tmp_path, wrap, path_type, parameter):
    weights = path_type(save_random_weights(tmp_path, "test_resnet")[1])
    backbone = Pretrained("test_resnet", weights=weights)
    model = wrap(
        make_linear_classifier(
            backbone=backbone, image_size=8, max_epochs=1, memory=tmp_path / "cache"
        )
    )
    model.fit(*train).save(file)
    assert tmp_path.name.encode() not in file.read_bytes()
    assert model.get_params()[parameter] == weights

    sklt.load(file).save(file)
    loaded = sklt.load(file)
    assert have_same_probabilities(loaded, model, train[0], atol=1e-5)
    with pytest.raises(ValueError, match="backbone__weights=path"):
        clone(loaded).fit(*train)
    assert loaded.set_params(**{parameter: weights}).fit(*train).predict(train[0]).shape == (88,)


def test_v1_fastnet_migrates_to_one_expert():
    model = sklt.load(FORMATS / "v1_fastnet.sklt")
    assert model.backbone.experts == model.backbone_.experts == 1


@pytest.mark.parametrize("name", ["v1_fastnet", "v2_experts", "v3_gated"])
def test_migrated_fastnet_round_trips(name, file):
    old = sklt.load(FORMATS / f"{name}.sklt")
    old.save(file)
    reloaded = sklt.load(file)
    assert reloaded.backbone_.expansion == 1
    assert have_same_probabilities(old, reloaded, np.load(FORMATS / f"{name}.npz")["X"])


@given(data=st.data(), truncate=st.booleans())
def test_corrupted_file_raises_or_loads_unchanged(file, data, truncate):
    content = bytearray((FORMATS / "v1_fastnet.sklt").read_bytes())
    index = data.draw(st.integers(0, 4000) | st.integers(0, len(content) - 1))
    content[index] ^= data.draw(st.integers(1, 255))
    file.write_bytes(content[:index] if truncate else content)
    try:
        model = sklt.load(file)
    except ValueError as error:
        assert str(file) in str(error)
    else:
        assert have_same_probabilities(
            model, sklt.load(FORMATS / "v1_fastnet.sklt"), make_patterns()[0]
        )


def test_load_rejects_foreign_newer_and_oversized_files(file):
    with safetensors.safe_open(FORMATS / "v1_fastnet.sklt", "pt") as reader:
        metadata, weights = reader.metadata(), {"weight": torch.ones(1)}
    for content, message in [
        (
            safetensors.torch.save(weights, {**metadata, "format_version": "999"}),
            "newer sklt.*Upgrade",
        ),
        (safetensors.torch.save(weights), "not a saved sklt model"),
        (pickle.dumps(make_linear_classifier()), "not a saved sklt model"),
        (struct.pack("<Q", 2**40) + json.dumps({}).encode(), "limit of 67,108,864"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            sklt.load(file)


def make_setter(value, *keys):
    """Return a function that sets the value at the path `keys` of a description."""

    def mutate(node, tensors):
        for key in keys[:-1]:
            node = dict(node.get("dict", node))[key]
        if "dict" in node:
            node["dict"].append([keys[-1], value])
        else:
            node[keys[-1]] = value

    return mutate


HUGE_IMAGES = make_setter({"tuple": [6000, 6000]}, "model", "format", "size")


@pytest.mark.parametrize(
    ("saved", "mutate"),
    [
        ("v1_lenet5", HUGE_IMAGES),
        ("v2_transformer", HUGE_IMAGES),
        ("v2_experts", make_setter(8, "model", "backbone", "params", "width")),
        (
            "v2_transformer",
            make_setter("vit_large_patch16_224", "model", "backbone", "params", "name"),
        ),
    ],
)
def test_load_rejects_shape_mismatch_before_allocation(file, saved, mutate):
    class SmallTensorsOnly(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not torch.nn.parameter.is_lazy(result):
                assert result.is_meta or result.numel() < 500_000
            return result

    write_modified_copy(FORMATS / f"{saved}.sklt", file, mutate)
    with SmallTensorsOnly(), pytest.raises(ValueError, match="model.sklt.*described with shape"):
        sklt.load(file)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (make_setter(np.nan, "model", "temperature"), "temperature"),
        (make_setter(-1.0, "model", "temperature"), "temperature"),
        (make_setter(np.inf, "model", "head", "gain"), "gain"),
        (make_setter([np.nan, 1, 1], "model", "prior", "array"), "prior"),
        (make_setter(np.nan, "model", "format", "range", "high"), "range.high"),
        (make_setter([0, 1], "fitted", "classes_", "array"), "class"),
        (make_setter("U9999999", "fitted", "classes_", "dtype"), "unsupported dtype"),
        (lambda _, tensors: tensors["head.delta"].fill_(np.nan), "head.delta is not finite"),
    ],
)
def test_load_rejects_invalid_values(file, mutate, message):
    with pytest.raises(ValueError, match=f"model.sklt is damaged.*{message}"):
        sklt.load(write_modified_copy(FORMATS / "v2_calibrated.sklt", file, mutate))


def test_load_rejects_nan_flip_weight(file):
    write_modified_copy(
        FORMATS / "v4_expanded.sklt", file, make_setter(np.nan, "model", "flip_weight")
    )
    with pytest.raises(ValueError, match="model.sklt is damaged.*flip_weight"):
        sklt.load(file)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_save_preserves_file_mode(file, mode):
    file.touch()
    file.chmod(mode)
    sklt.load(FORMATS / "v2_calibrated.sklt").save(file)
    assert file.stat().st_size and file.stat().st_mode & 0o777 == mode
