"""The labels that `select_for_labeling` saves, and the cost of the tools that embed a data set."""

import numpy as np
from sklearn.base import clone

from sklt import LongTailImageClassifier
from sklt.inspection import select_for_labeling
from sklt.model_selection import cross_val_report
from sklt.preprocessing import ImageEmbedder

from ..helpers.drawings import make_labels
from ..helpers.features import make_features, make_linear_probe
from .common import measure_cpu_seconds, print_row

DATA_SETS = [
    "clothing_lt",
    "flowers_lt",
    "skin_lesions",
    "sound_spectrograms",
    "steel_defects",
    "tiles",
]
BATCH_FRACTION, ROUND_COUNT = 0.025, 8
# Random labels need no refit between rounds, so only these rounds are scored.
RANDOM_ROUNDS = [0, 2, 4, 6, 8, 12, 16, 24, 32]


def _load_features(bench, name):
    """Return frozen features and labels, which are kept in the output directory."""
    path = bench.get_output_path(f"{name}_features.npz")
    if not path.exists():
        X, y, X_test, y_test = bench.load_real_set(name)[0]
        embedder = ImageEmbedder().fit(X)
        features, test_features = embedder.transform(X), embedder.transform(X_test)
        np.savez(path, X_train=features, y_train=y, X_test=test_features, y_test=y_test)
    arrays = np.load(path)
    return [(arrays[f"X_{part}"].astype("f4"), arrays[f"y_{part}"]) for part in ("train", "test")]


def _simulate_labeling(train, test, seed):
    """Return the labelled fraction and the accuracy in each round, active and then random."""
    (X, y), rng = train, np.random.default_rng(seed)
    rows = np.array([rng.choice(np.flatnonzero(y == code)) for code in np.unique(y)])
    order = np.append(rows, rng.permutation(np.delete(np.arange(len(y)), rows)))
    batch_size, model = round(BATCH_FRACTION * len(y)), make_linear_probe(random_state=seed)

    def score_rows(rows):
        return len(rows) / len(y), model.fit(X[rows], y[rows]).score(*test)

    random = [score_rows(order[: len(rows) + batch_size * index]) for index in RANDOM_ROUNDS]
    active = [score_rows(rows)]
    for _ in range(ROUND_COUNT):
        pool = np.delete(np.arange(len(y)), rows)
        rows = np.append(rows, pool[select_for_labeling(model, X[pool], batch_size)])
        active.append(score_rows(rows))
    return active, random


def _print_savings(name, active, random):
    cells, reached = [], np.maximum.accumulate(random[:, 1])
    for fraction, accuracy in active[2::2]:
        ratio = np.interp(accuracy, reached, random[:, 0]) / fraction
        bound = "at least " if accuracy > reached[-1] else ""
        baseline = np.interp(fraction, *random.T)
        cells.append(f"{fraction:.0%}: {accuracy:.1%} against {baseline:.1%}, {bound}{ratio:.1f}×")
    print_row(name, *cells)


def measure_label_savings(bench):
    """From one label a class: accuracy, and how many times as many labels random needs for it."""
    curves = []
    for name in DATA_SETS:
        data = _load_features(bench, name)
        curves.append(np.mean([_simulate_labeling(*data, seed) for seed in bench.seeds], 0))
        _print_savings(name, *curves[-1])
    _print_savings("mean", *np.mean(curves, 0))


def measure_selection_cost(bench):
    """Selecting 1% of a pool of feature rows of 50 classes, beside `predict_proba`."""
    model = make_linear_probe().fit(*make_features([5] * 50))
    for row_count in (1_000, 25_000, 100_000):
        X = make_features([row_count // 50] * 50, seed=1)[0].astype("f4")
        elapsed = measure_cpu_seconds(select_for_labeling, model, X, row_count // 100)
        baseline = measure_cpu_seconds(model.predict_proba, X)
        print_row(f"{row_count:,} rows", f"{elapsed:.2f} s", f"predict_proba {baseline:.2f} s")


def _time_report(name, model, X, y):
    fit_time = measure_cpu_seconds(clone(model).fit, X, y)
    elapsed = measure_cpu_seconds(cross_val_report, model, X, y)
    print_row(
        name, f"fit {fit_time:.1f} s", f"report {elapsed:.1f} s = {elapsed / fit_time:.2f} fits"
    )


def measure_report_cost(bench, step=1):
    """`cross_val_report` beside one frozen fit, with no `memory`."""
    X, y = (part[::step] for part in bench.load_clothing()[:2])
    model = LongTailImageClassifier("pretrained", random_state=bench.seeds[0])
    # Loads the weights, and imports the training code.
    clone(model).fit(X[:4], make_labels([2, 2]))
    _time_report(f"{len(y)} photos", model, X, y)


def measure_quarter_report_cost(bench):
    measure_report_cost(bench, step=4)


PARTS = [measure_label_savings, measure_selection_cost, measure_report_cost]
ON_REQUEST = [measure_quarter_report_cost]
