"""What `memory=` saves in a search, and our defaults beside classical baselines."""

import tempfile

import numpy as np
from imblearn.ensemble import BalancedRandomForestClassifier, EasyEnsembleClassifier
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from sklt import LongTailImageClassifier
from sklt.backbones import FastNet
from sklt.preprocessing import ImageEmbedder, ImageFlattener
from sklt.rebalance import REBALANCERS, TauNorm

from .common import evaluate_estimator, format_accuracies, measure_seconds, print_row


def _time_search(clf, grid, X, y, cached, **options):
    with tempfile.TemporaryDirectory() as directory:
        search = GridSearchCV(
            clf.set_params(memory=directory if cached else None),
            grid,
            error_score="raise",
            **options,
        )
        return measure_seconds(lambda: search.fit(X, y)), search.cv_results_["mean_test_score"]


def _time_pretrained_searches(bench, cached):
    X, y, _, _ = bench.load_clothing()
    clf = LongTailImageClassifier("pretrained", random_state=bench.seeds[0])
    clf.fit(X[::40], y[::40])
    single_seconds = measure_seconds(lambda: clf.fit(X, y))
    grid = {
        "sampler": [None, "sqrt", "balanced", "emsgd"],
        "loss": ["cross_entropy", "focal", "balanced_softmax"],
    }
    results = [_time_search(clf, grid, X, y, use_cache, cv=3) for use_cache in cached]
    print_row("one fit", f"{single_seconds:.1f} s")
    print_row(
        "search with memory",
        f"{results[0][0]:.1f} s",
        f"{results[0][0] / single_seconds:.2f}× one fit",
    )
    return results


def measure_pretrained_grid(bench):
    (cached_seconds, scores), (uncached_seconds, uncached_scores) = _time_pretrained_searches(
        bench, [True, False]
    )
    print_row(
        "search without",
        f"{uncached_seconds:.0f} s",
        f"{uncached_seconds / cached_seconds:.1f}× slower",
        f"scores differ by {np.abs(scores - uncached_scores).max():.4f}",
    )


def measure_cached_grid_only(bench):
    _time_pretrained_searches(bench, [True])


def measure_second_stages(bench):
    X, y, _, _ = bench.load_cifar(10)
    clf = LongTailImageClassifier(FastNet(0.5), max_epochs=10, random_state=bench.seeds[0])
    split = {
        "cv": [(np.flatnonzero(np.arange(len(y)) % 3), np.arange(0, len(y), 3))],
        "refit": False,
    }
    single_seconds, _ = _time_search(clf, {"rebalance": ["crt"]}, X, y, False, **split)
    grid_seconds, _ = _time_search(
        clf, {"rebalance": [*REBALANCERS, TauNorm(0.5)]}, X, y, True, **split
    )
    ratio = grid_seconds / single_seconds
    print_row(f"one candidate {single_seconds:.1f} s", f"six {grid_seconds:.1f} s", f"{ratio:.2f}×")


def _measure_baselines(data, cache, seed):
    """Our own rows of these tables are in the `cifar` and `photos` benchmarks."""
    X, y, X_test, y_test = data
    for name, step in [("pixels", ImageFlattener(32)), ("embeddings", ImageEmbedder(memory=cache))]:
        rows, test_rows = step.fit_transform(X), step.transform(X_test)
        for model in (
            make_pipeline(SMOTE(k_neighbors=4, random_state=seed), LogisticRegression()),
            BalancedRandomForestClassifier(n_jobs=-1, random_state=seed),
            EasyEnsembleClassifier(n_jobs=-1, random_state=seed),
        ):
            label = (
                "SMOTE + LogisticRegression" if hasattr(model, "steps") else type(model).__name__
            )
            print_row(
                label,
                name,
                *format_accuracies(evaluate_estimator(model, rows, y, test_rows, y_test)),
            )


def measure_clothing_baselines(bench):
    _measure_baselines(bench.load_clothing(), None, bench.seeds[0])


def measure_cifar_baselines(bench):
    _measure_baselines(bench.load_cifar(10), bench.get_output_path("cifar10_cache"), bench.seeds[0])


PARTS = [
    measure_pretrained_grid,
    measure_second_stages,
    measure_clothing_baselines,
    measure_cifar_baselines,
]
ON_REQUEST = [measure_cached_grid_only]
