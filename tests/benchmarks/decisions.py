"""Prediction sets, recall targets and label errors, beside MAPIE and cleanlab."""

import importlib

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from sklt import ConformalClassifier, LongTailImageClassifier
from sklt.datasets import load_image_folder
from sklt.inspection import audit
from sklt.preprocessing import ImageEmbedder

from ..helpers.drawings import make_labels
from ..helpers.features import make_linear_probe
from .common import measure_cpu_seconds, print_row, track_peak_memory


class PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """Its `X` is its probabilities, so that every method can get the same ones."""

    def fit(self, X, y):
        self.classes_, self.n_features_in_ = np.unique(y), X.shape[1]
        return self

    def predict_proba(self, X):
        return X

    def predict(self, X):
        return X.argmax(1)


def _import_peer(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        name = module.partition(".")[0]
        print_row(name, f"skipped: pip install {name}")
        return None


def _create_linear_probe(bench):
    cache = bench.get_output_path("decisions_cache")
    return LongTailImageClassifier("pretrained", memory=cache, random_state=bench.seeds[0])


def _predict_out_of_fold(estimator, X, y):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_predict(estimator, X, y, cv=folds, method="predict_proba")


def _select_tail_classes(y):
    counts = np.bincount(y)
    return np.argsort(-counts, kind="stable")[-(len(counts) // 3) :]


def _compare_sets(bench, name, X, y, X_test, y_test):
    def print_coverage(method, sets):
        covered = np.bincount(y_test, sets[np.arange(len(sets)), y_test]) / np.bincount(y_test)
        tail, size = covered[_select_tail_classes(y)].mean(), sets.sum(1).mean()
        print_row(
            name, method, f"coverage {covered.mean():.1%}", f"tail {tail:.1%}", f"size {size:.1f}"
        )

    ours = ConformalClassifier(_create_linear_probe(bench)).fit(X, y)
    print_coverage("sklt", ours.predict_set(X_test))

    held_out = _predict_out_of_fold(_create_linear_probe(bench), X, y)
    new = ours.predict_proba(X_test)
    precomputed = PrecomputedClassifier().fit(held_out, y)
    same = ConformalClassifier(FrozenEstimator(precomputed)).fit(held_out, y)
    print_coverage("no allowance for rare classes", same.predict_set(new))
    # A class with too few images is always in the set.
    own = [np.sort(np.append(held_out[y == c, c], 0)) for c in ours.classes_]
    print_coverage("class-wise", new >= [scores[len(scores) // 10] for scores in own])
    mapie = _import_peer("mapie.classification")
    for prior, class_prior in [("uniform", 1), ("training", np.bincount(y))] if mapie else []:
        before, after = (
            p * class_prior / (p * class_prior).sum(1, keepdims=True) for p in (held_out, new)
        )
        peer = mapie.SplitConformalClassifier(precomputed, confidence_level=0.9)
        sets = peer.conformalize(before, y).predict_set(after)[1][..., 0]
        print_coverage(f"MAPIE, {prior} prior", sets)


def measure_plankton_sets(bench):
    _compare_sets(bench, "plankton_lt", *bench.load_plankton())


def measure_cifar_sets(bench):
    _compare_sets(bench, "CIFAR-100-LT", *bench.load_cifar(100))


def _make_blobs(counts, rng):
    y = make_labels(counts)
    return (2.5 * np.eye(len(counts), 8)[y] + rng.normal(size=(len(y), 8))).astype("f4"), y


def measure_recall(bench):
    """A recall of 90% for a class of 40, over 200 training sets of Gaussian features."""
    rng = np.random.default_rng(bench.seeds[0])
    X_test = _make_blobs([0, 0, 5000], rng)[0]
    clf = LogisticRegression(class_weight="balanced")
    for confidence in (None, 0.9):
        alarm = ConformalClassifier(clf, {2: 0.9}, confidence=confidence, random_state=0)
        fits = (alarm.fit(*_make_blobs([300, 100, 40], rng)) for _ in range(200))
        recalls = np.array([fit.predict_set(X_test)[:, 2].mean() for fit in fits])
        held = f"holds in {np.mean(recalls >= 0.9):.1%}"
        print_row(f"confidence={confidence}", f"mean recall {recalls.mean():.1%}", held)


def _make_objects(object_counts, frame_counts, rng):
    """Return frames of Gaussian objects. The number of frames is drawn from `frame_counts`."""
    objects, y = _make_blobs(object_counts, rng)
    groups = np.repeat(np.arange(len(y)), rng.choice(frame_counts, len(y)))
    return objects[groups] + rng.normal(0, 0.3, (len(groups), 8)).astype("f4"), y[groups], groups


def measure_grouped_recall(bench, set_count=200):
    """The linear probe's recall on new objects, from 60, 30 and 20 objects of 1 to 64 frames."""
    # With `memory`, the three targets reuse the heads of each training set.
    estimator = make_linear_probe(memory=bench.get_output_path("grouped_recall_cache"))
    targets = [({2: 0.9}, None), (0.9, None), ({2: 0.8}, 0.9)]
    recalls = np.zeros((len(targets), 2, set_count))
    for seed in range(set_count):
        rng = np.random.default_rng([bench.seeds[0], seed])
        X, y, groups = _make_objects([60, 30, 20], [1, 2, 4, 16, 64], rng)
        X_test, y_test, _ = _make_objects([500] * 3, [1], rng)
        for index, (target, confidence) in enumerate(targets):
            codes = list(target) if isinstance(target, dict) else [0, 1, 2]
            model = ConformalClassifier(estimator, target, confidence=confidence, random_state=seed)
            sets = model.fit(X, y, groups=groups).predict_set(X_test)
            new = np.mean([sets[y_test == code, code].mean() for code in codes])
            recalls[index, :, seed] = new, model.recall_[codes].mean()
    for (target, confidence), (new, reported) in zip(targets, recalls):
        level = target[2] if isinstance(target, dict) else target
        print_row(
            f"recall={target}, confidence={confidence}",
            f"new objects {new.mean():.1%} ± {new.std() / set_count**0.5:.1%}",
            f"recall_ {reported.mean():.1%}",
            f"holds in {np.mean(new >= level):.1%}",
        )


def _compare_audits(bench, name, X, truth):
    """Print means over the seeds, each of which changes another 5% of the labels."""
    rank, flag = _import_peer("cleanlab.rank"), _import_peer("cleanlab.filter")
    features = ImageEmbedder(memory=_create_linear_probe(bench).memory).fit_transform(X)
    n_classes, error_count, results = truth.max() + 1, round(0.05 * len(truth)), {}
    for seed in bench.seeds:
        rng, y = np.random.default_rng(seed), truth.copy()
        changed = rng.choice(len(y), error_count, replace=False)
        y[changed] = (y[changed] + rng.integers(1, n_classes, error_count)) % n_classes
        report = audit(_create_linear_probe(bench), X, y)
        flagged_rows = {"sklt": report.nlargest(error_count, "suspicion").index}
        peers = [
            ("our classifier", _create_linear_probe(bench), X),
            ("logistic regression", LogisticRegression(C=0.01, max_iter=300), features),
        ]
        for model, estimator, rows in peers if rank else []:
            held_out = _predict_out_of_fold(estimator, rows, y)
            quality = rank.get_label_quality_scores(y, held_out)
            flagged_rows[f"cleanlab's ranking, {model}"] = np.argsort(quality)[:error_count]
            flagged = flag.find_label_issues(y, held_out, n_jobs=1)
            flagged_rows[f"cleanlab's flags, {model}"] = np.flatnonzero(flagged)
        is_correct_tail = (y == truth) & np.isin(y, _select_tail_classes(truth))
        for method, rows in flagged_rows.items():
            found = np.isin(changed, rows).mean()
            results.setdefault(method, []).append((len(rows), found, is_correct_tail[rows].sum()))
    for method, values in results.items():
        n_rows, found, tail = np.mean(values, 0)
        print_row(
            name, method, f"{n_rows:.0f} rows", f"found {found:.1%}", f"right tail {tail:.1f}"
        )


def measure_flower_labels(bench):
    X, y = load_image_folder(bench.data / "flowers_lt" / "train", return_X_y=True)
    _compare_audits(bench, "flowers_lt", X, np.unique(y, return_inverse=True)[1])


def measure_cifar_labels(bench):
    _compare_audits(bench, "CIFAR-10-LT", *bench.load_cifar(10)[:2])


def _time_tools(name, clf, X, y):
    fit_seconds = measure_cpu_seconds(lambda: clone(clf).fit(X, y))
    print_row(name, "fit", f"{fit_seconds:.1f} s")
    for tool, function in [
        ("ConformalClassifier.fit", lambda: ConformalClassifier(clf).fit(X, y)),
        ("audit", lambda: audit(clf, X, y)),
    ]:
        with track_peak_memory() as memory:
            elapsed = measure_cpu_seconds(function)
        cost = f"{elapsed:.1f} s = {elapsed / fit_seconds:.2f} fits"
        print_row(name, tool, cost, f"{memory.megabytes:.0f} MB")


def measure_cost(bench, step=1):
    """With no `memory`, so that each embeds every photo."""
    X, y = (part[::step] for part in bench.load_clothing()[:2])
    clf = _create_linear_probe(bench).set_params(memory=None)
    clone(clf).fit(X[:: 60 // step], y[:: 60 // step])
    _time_tools(f"{len(y)} photos", clf, X, y)


def measure_quarter_cost(bench):
    measure_cost(bench, step=4)


def measure_scale(bench):
    rng = np.random.default_rng(bench.seeds[0])
    for n_rows in (25_000, 100_000):
        frequencies = 0.9 ** np.arange(50)
        y = rng.choice(50, n_rows, p=frequencies / frequencies.sum())
        X = (rng.normal(size=(50, 64))[y] + 3 * rng.normal(size=(n_rows, 64))).astype("f4")
        _time_tools(f"{n_rows:,} rows", LongTailImageClassifier("linear", max_epochs=2), X, y)


PARTS = [
    measure_plankton_sets,
    measure_cifar_sets,
    measure_recall,
    measure_grouped_recall,
    measure_flower_labels,
    measure_cifar_labels,
]
PARTS += [measure_cost, measure_scale]
ON_REQUEST = [measure_quarter_cost]
