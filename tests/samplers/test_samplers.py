import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from imblearn.combine import SMOTETomek
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import (
    InstanceHardnessThreshold,
    NearMiss,
    NeighbourhoodCleaningRule,
    RandomUnderSampler,
)
from imblearn.utils.estimator_checks import parametrize_with_checks
from imblearn.utils.testing import all_estimators
from PIL import Image
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_validate
from torch.utils.data import DataLoader, TensorDataset

from sklt.samplers import (
    SAMPLERS,
    EqualBatchSampler,
    ImageSMOTE,
    OverSampler,
    TrainingSet,
    WeightedSampler,
    as_sampler,
    from_name,
)

from ..helpers.drawings import make_labels, make_patterns
from ..helpers.estimators import (
    BatchRecorder,
    FailOnTrainBegin,
    have_same_probabilities,
    make_linear_classifier,
)

ALL = [*(make() for make in SAMPLERS.values()), WeightedSampler(), OverSampler(noise=0.05)]
for sampler in ALL:
    sampler.set_params(random_state=0)
INDEXING = [sampler for sampler in ALL if sampler.__sklearn_tags__().sampler_tags.sample_indices]


@parametrize_with_checks(ALL)
def test_imbalanced_learn_checks(estimator, check):
    if estimator.takes_tags and check.func.__name__ == "check_target_type":
        pytest.skip("it requires tags to be refused")
    check(estimator)


@pytest.mark.parametrize("sampler", ALL, ids=str)
def test_images_and_flat_rows_resample_identically(train, sampler):
    X, y = train
    images, labels = clone(sampler).fit_resample(X, y)
    assert (images.shape[1:], images.dtype) == (X.shape[1:], X.dtype)
    flat = clone(sampler).fit_resample(X.reshape(88, -1), y)[0]
    np.testing.assert_array_equal(flat, images.reshape(len(labels), -1))
    assert torch.equal(clone(sampler).fit_resample(torch.tensor(X), y)[0], torch.tensor(images))
    assert make_pipeline(clone(sampler), make_linear_classifier()).fit(X, y).score(X, y) > 0.8


@pytest.mark.parametrize("sampler", INDEXING, ids=str)
@pytest.mark.parametrize(
    "container", [list, np.array, pd.DataFrame, lambda v: pd.Series(v, index=range(88, 0, -1))]
)
def test_fit_resample_selects_paths(train, sampler, container):
    paths, sampler = [f"{row}.jpg" for row in range(88)], clone(sampler)
    X, y = sampler.fit_resample(container(paths), train[1])
    assert type(X) is type(container(paths))
    assert np.ravel(X).tolist() == [paths[row] for row in sampler.sample_indices_]
    np.testing.assert_array_equal(y, train[1][sampler.sample_indices_])


def test_fit_resample_preserves_pil_images(train):
    images = [Image.fromarray(image) for image in train[0]]
    assert OverSampler().fit_resample(images, train[1])[0][5] is images[5]
    for X in (images, ["a.jpg"] * 88):
        with pytest.raises(ValueError, match="ImageEmbedder"):
            ImageSMOTE().fit_resample(X, train[1])
    with pytest.raises(ValueError, match="fit_resample"):
        ImageSMOTE().batches(train[1], 8)


@pytest.mark.parametrize(
    "sampler",
    [*INDEXING, WeightedSampler({0: 1, 1: 9, 2: 30}, 600, replacement=False, random_state=0)],
    ids=str,
)
def test_dataloader_matches_class_probabilities(sampler):
    counts = [5000, 700, 300]
    y = np.random.default_rng(0).permutation(make_labels(counts))
    batches = sampler.batches(y, batch_size=500, n_epochs=3)
    loader = DataLoader(TensorDataset(torch.tensor(y)), batch_sampler=batches)
    for progress in (0, 0.5, 1):
        drawn = [labels for (labels,) in loader]
        assert len(drawn) == len(loader)
        drawn = torch.cat(drawn).numpy()
        assert len(drawn) == (getattr(sampler, "num_samples", None) or 6000)
        expected = sampler.class_probabilities(counts, progress)
        np.testing.assert_allclose(
            np.bincount(drawn) / len(drawn), expected, atol=2 / len(drawn) ** 0.5
        )


@pytest.mark.parametrize("name", SAMPLERS)
def test_estimator_matches_class_probabilities(name):
    counts, recorder = [800, 150, 50], BatchRecorder()
    clf = make_linear_classifier(
        sampler=name, loss="cross_entropy", max_epochs=1, batch_size=100, callbacks=[recorder]
    )
    clf.fit(*make_patterns(counts))
    drawn = np.concatenate([y for _, y in recorder.train_])
    expected = from_name(name).class_probabilities(counts, 1.0)
    assert len(drawn) == 1000
    np.testing.assert_allclose(np.bincount(drawn) / 1000, expected, atol=0.05)
    np.testing.assert_allclose(clf.prior_, expected)


@pytest.mark.parametrize("sampler", ALL, ids=str)
def test_an_absent_class_is_never_drawn(sampler):
    probabilities = sampler.class_probabilities([30, 0, 5])
    assert probabilities[1] == 0 and probabilities.sum() == pytest.approx(1)


@given(counts=st.lists(st.integers(1, 40), min_size=2, max_size=9), batch_size=st.integers(1, 20))
def test_equal_batch_sampler_balances_every_batch(counts, batch_size):
    y = make_labels(counts)
    loader = EqualBatchSampler(0).batches(y, batch_size)
    batches = [batch for _ in range(3) for batch in loader]
    for batch in batches:
        assert len(batch) == batch_size
        assert np.ptp(np.bincount(y[batch], minlength=len(counts))) <= 1
    uses = np.bincount(np.concatenate(batches), minlength=len(y))
    assert all(np.ptp(uses[y == label]) <= 1 for label in range(len(counts)))


def test_overriding_plan_sets_depends_on_rows():
    class Renamed(EqualBatchSampler):
        pass

    class Custom(EqualBatchSampler):
        def plan(self, data):
            return super().plan(data)

    assert Custom().depends_on_rows and not Renamed().depends_on_rows
    assert [name for name in SAMPLERS if from_name(name).depends_on_rows] == ["smote"]


def test_instance_sampling_is_a_shuffle(train):
    assert sorted(from_name("instance").fit_resample(np.arange(88), train[1])[0]) == list(range(88))


def test_weighted_sampler_accepts_mapping_and_callable(train):
    names = np.array(["a", "b", "c"])[train[1]]
    by_label = WeightedSampler({"a": 0, "b": 1, "c": 2.5})
    np.testing.assert_allclose(
        by_label.class_probabilities({"c": 8, "a": 60, "b": 20}), [0, 0.5, 0.5]
    )
    assert set(by_label.fit_resample(train[0], names)[1]) == {"b", "c"}
    assert set(WeightedSampler(lambda y: y == "c").fit_resample(train[0], names)[1]) == {"c"}
    with pytest.raises(ValueError, match="88 rows without replacement from the 28"):
        by_label.set_params(replacement=False).fit_resample(train[0], names)
    with pytest.raises(ValueError, match="no entry for 'c'"):
        WeightedSampler({"a": 1, "b": 1}).fit_resample(train[0], names)


def test_noise_affects_only_repeated_rows(train):
    X, y = train[0] / 255, train[1]
    noisy = OverSampler(0.05, random_state=0).fit_resample(X, y)[0]
    clean = OverSampler(random_state=0).fit_resample(X, y)[0]
    np.testing.assert_array_equal(noisy[:88], X)
    assert (noisy - clean)[88:].std() == pytest.approx(0.05, rel=0.05)
    assert noisy.min() >= 0 and noisy.max() <= 1


def test_smote_stays_between_the_parents():
    X, y = make_patterns((30, 3, 1), noise=80)
    synthetic, labels = ImageSMOTE(random_state=0).fit_resample(X, y)
    assert np.bincount(labels).tolist() == [30, 30, 30]
    assert (synthetic[labels == 2] == X[-1]).all()
    middle = synthetic[labels == 1]
    assert (middle >= X[y == 1].min(0)).all() and (middle <= X[y == 1].max(0)).all()
    assert len(np.unique(middle, axis=0)) > 20


def test_smote_interpolates_to_nearest_neighbor():
    # Far-apart pairs, on a large offset, in a class that is searched in several blocks.
    pairs = 1e7 + 10 * np.repeat(np.arange(150.0), 2) + np.tile([0, 1], 150)
    X, y = np.append(np.zeros(600), pairs)[:, None], np.repeat([0, 1], [600, 300])
    synthetic = ImageSMOTE(k_neighbors=1, random_state=0).fit_resample(X, y)[0][900:] % 10
    assert ((synthetic > 0) & (synthetic < 1)).all()


def test_imblearn_smote_receives_floats_and_reports_small_class():
    X, y = make_patterns((30, 3), noise=80)
    names, recorder = np.array(["cat", "lynx"])[y], BatchRecorder()
    with pytest.raises(ValueError, match="class 'lynx' has 3"):
        make_linear_classifier(sampler=SMOTE(), callbacks=[FailOnTrainBegin()]).fit(X, names)
    make_linear_classifier(sampler=SMOTE(k_neighbors=2), callbacks=[recorder]).fit(X, names)
    synthetic = np.concatenate([images[labels == 1] for images, labels in recorder.train_])
    synthetic = np.rint(255 * synthetic.transpose(0, 2, 3, 1))
    assert (synthetic >= X[y == 1].min(0)).all() and (synthetic <= X[y == 1].max(0)).all()


@pytest.mark.parametrize(
    "sampler",
    [
        RandomOverSampler(),
        RandomOverSampler(shrinkage=0.1),
        RandomUnderSampler(),
        NearMiss(),
        SMOTETomek(),
        OverSampler(0.05),
    ],
    ids=str,
)
def test_any_imbalanced_learn_sampler_trains(train, test, sampler, device):
    clf = make_linear_classifier(sampler=sampler, loss="cross_entropy", device=device)
    weights = np.ones(88)
    assert clf.fit(*train, weights).score(*test) > 0.9
    np.testing.assert_allclose(clf.prior_, 1 / 3)
    assert have_same_probabilities(clf, clone(clf).fit(*train, weights), test[0], 1e-5)
    assert not hasattr(sampler, "sampling_strategy_")


def test_dropped_rows_are_not_mixing_partners(train):
    seen = set()

    def record_images(images):
        seen.update(image.numpy().tobytes() for image in images)
        return images

    make_linear_classifier(sampler="under", augment=[record_images, "cmo"]).fit(*train)
    assert len(seen) == 3 * 8


@pytest.mark.parametrize(("name", "kind"), all_estimators(type_filter="sampler"))
def test_imblearn_samplers_are_invariant_to_label_type(name, kind):
    X, y = make_patterns((24, 16, 12), shape=(4, 4), noise=150)
    options = {"SMOTENC": {"categorical_features": [0]}}.get(name, {})
    fits = [
        make_linear_classifier(sampler=kind(**options), max_epochs=1).fit(X, np.array(labels)[y])
        for labels in ([0, 1, 2], ["cat", "fox", "lynx"], [-7, 10, 200])
    ]
    for fit in fits[1:]:
        np.testing.assert_array_equal(fit.predict_proba(X), fits[0].predict_proba(X))


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        (InstanceHardnessThreshold, {"cat": 10}),
        (RandomUnderSampler, lambda y: {y[0]: 10}),
        (NeighbourhoodCleaningRule, ["cat"]),
    ],
)
def test_sampling_strategy_uses_original_labels(kind, strategy):
    X, y = make_patterns((40, 20, 12), shape=(4, 4), noise=400)
    names, sampler = np.array(["cat", "fox", "lynx"])[y], kind(sampling_strategy=strategy)
    data = TrainingSet(names, 8, np.random.default_rng(0), lambda: X.reshape(len(X), -1) / 255)
    kept = np.bincount(y, as_sampler(sampler).plan(data).row_probabilities(0) > 0)
    assert kept[0] < 40 and kept[1:].tolist() == [20, 12]


FEATURES = np.random.default_rng(0).random((24, 3), dtype=np.float32)
LABELS = np.tile(["cat", "cat", "cat", "lynx"], 6)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("parameter", ["groups", "sample_weight"])
@pytest.mark.parametrize("name", ["instance", "balanced", "over", "smote"])
def test_pipeline_rejects_row_metadata_after_sampler(name, parameter, routing):
    with config_context(enable_metadata_routing=routing):
        classifier = (
            make_linear_classifier().set_fit_request(sample_weight=True)
            if routing
            else make_linear_classifier()
        )
        pipeline = make_pipeline(from_name(name), "passthrough", classifier)
        key = parameter if routing else f"longtailimageclassifier__{parameter}"
        with pytest.raises(ValueError, match=f"not {parameter}.*sampler="):
            pipeline.fit(FEATURES, LABELS, **{key: np.arange(24) // 2})


def test_pipeline_accepts_groups_for_the_splitter_only():
    pipeline = make_pipeline(from_name("balanced"), LogisticRegression())
    with config_context(enable_metadata_routing=True):
        options = {"cv": GroupKFold(2), "params": {"groups": np.arange(24) // 4}}
        scores = cross_validate(pipeline, FEATURES, LABELS, error_score="raise", **options)
        assert pipeline.fit(FEATURES, LABELS).classes_.tolist() == ["cat", "lynx"]
    assert np.isfinite(scores["test_score"]).all()


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("container", [pl.DataFrame, pl.Series])
def test_fit_resample_preserves_polars_containers(name, container):
    sampler = from_name(name).set_params(random_state=0)
    expected_X, expected_y = sampler.fit_resample(FEATURES, LABELS)
    X, y = container(FEATURES), pl.Series("species", LABELS, dtype=pl.Enum(["lynx", "cat"]))
    new_X, new_y = sampler.fit_resample(X, y)
    assert isinstance(new_X, container) and new_X.to_numpy().dtype == np.float32
    np.testing.assert_allclose(new_X.to_numpy(), expected_X)
    assert (new_y.name, new_y.dtype, new_y.to_list()) == ("species", y.dtype, expected_y.tolist())


@pytest.mark.parametrize(
    "y",
    [
        pl.DataFrame({"species": LABELS}),
        pl.Series([[label, "day"] for label in LABELS]),
        pl.DataFrame({"lynx": LABELS == "lynx", "day": [True] * 24}),
    ],
    ids=["label frame", "tag lists", "tag frame"],
)
def test_fit_resample_selects_polars_paths_and_targets(y):
    paths, sampler = pl.Series([f"{row}.jpg" for row in range(24)]), from_name("balanced")
    new_paths, new_y = sampler.fit_resample(paths, y)
    assert new_paths.equals(paths[sampler.sample_indices_])
    assert new_y.equals(y[sampler.sample_indices_])
