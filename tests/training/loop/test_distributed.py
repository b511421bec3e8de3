"""Real Dask workers and real gloo ranks, on this machine."""

import os
import threading
import time
from itertools import chain

import joblib
import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_validate
from skorch.callbacks import Checkpoint, Freezer, PrintLog, Unfreezer

from sklt import BalancedEnsembleClassifier, LongTailImageClassifier
from sklt.backbones import FastNet
from sklt.datasets import load_digits_lt

from ...helpers.drawings import make_patterns
from ...helpers.estimators import (
    BatchRecorder,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
    run_ranks,
)


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


X, Y = make_patterns((200, 60, 20), noise=100)
FOLDS = list(StratifiedKFold(2).split(X, Y))


def compute_search_scores(directory=None):
    grid = {"loss": ["focal", "vs"]}
    clf = make_tiny_classifier(max_epochs=4, precision="float32", checkpoint=directory)
    options = {"scoring": "neg_log_loss", "n_jobs": -1 if directory else 1, "error_score": "raise"}
    return GridSearchCV(clf, grid, cv=FOLDS, **options).fit(X, Y).cv_results_["mean_test_score"]


def test_dask_gives_the_local_results_and_survives_a_killed_worker(client, tmp_path, train):
    worker_pid, killed = next(iter(client.run(os.getpid).values())), threading.Event()

    def kill_worker_during_training():
        for _ in range(12_000):
            if any(tmp_path.glob("*.state")):
                psutil.Process(worker_pid).kill()
                return killed.set()
            time.sleep(0.01)

    threading.Thread(target=kill_worker_during_training, daemon=True).start()
    with joblib.parallel_config("dask", scatter=[X, Y, *chain(*FOLDS)]):
        scores = compute_search_scores(tmp_path)
    with joblib.parallel_config("dask"):
        ensemble = BalancedEnsembleClassifier(make_linear_classifier(), 3, n_jobs=-1).fit(*train)
    assert killed.is_set()
    np.testing.assert_allclose(scores, compute_search_scores(), rtol=0.02)
    assert have_same_probabilities(
        ensemble,
        BalancedEnsembleClassifier(make_linear_classifier(), 3).fit(*train),
        train[0],
        1e-5,
    )


def test_workers_do_not_oversubscribe_the_cores(train, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    scores = cross_validate(
        make_linear_classifier(), *train, cv=2, n_jobs=2, scoring=lambda *_: torch.get_num_threads()
    )
    assert scores["test_score"].max() <= max(1, joblib.cpu_count() // 2)


def create_digits_classifier(**params):
    return LongTailImageClassifier(
        FastNet(0.25), max_epochs=15, sampler="sqrt", device="cpu", random_state=0, **params
    )


def record_batches():
    """Return the images of each batch of one epoch."""
    recorder = BatchRecorder()
    make_linear_classifier(sampler="emsgd", max_epochs=1, callbacks=[recorder]).fit(
        *make_patterns()
    )
    return [sorted(image.tobytes() for image in images) for images, _ in recorder.train_]


def fit_with_freezers(directory):
    """Return the probabilities and logged line count of a fit that freezes and restores."""
    lines = []
    callbacks = [
        Freezer("encoder.*"),
        Unfreezer("encoder.body.*", at=2),
        Checkpoint(lambda net: len(net.history) == 3, dirname=directory, load_best=True),
        PrintLog(sink=lines.append),
    ]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        backbone = torch.nn.Conv2d(3, 4, 3)
    options = {"optimizer": "sgd", "lr": 0.01, "max_epochs": 4, "batch_size": 44, "augment": None}
    clf = make_linear_classifier(
        backbone=backbone, callbacks=callbacks, precision="float32", **options
    )
    return clf.fit(*make_patterns()).predict_proba(make_patterns()[0]), len(lines)


def run_rank(directory):
    digits, rank = load_digits_lt(), int(os.environ["RANK"])
    clf = create_digits_classifier(checkpoint=directory).fit(digits.X, digits.y)
    two_stage = make_tiny_classifier(rebalance="crt", early_stopping=2, random_state=None).fit(
        *make_patterns()
    )
    result = {
        "clf": clf,
        "again": create_digits_classifier(checkpoint=directory).fit(digits.X, digits.y),
        "two_stage": two_stage,
        "draws": record_batches(),
        "freezers": fit_with_freezers(f"{directory}/ranks"),
    }
    with pytest.raises(ValueError, match="different data"):
        make_linear_classifier().fit(*make_patterns((60 + rank, 20)))
    joblib.dump(result, f"{directory}/{rank}.joblib")


def test_two_ranks_train_one_model(tmp_path):
    run_ranks(__name__, tmp_path)
    first, second = (joblib.load(tmp_path / f"{rank}.joblib") for rank in range(2))
    digits = load_digits_lt()
    assert have_same_probabilities(
        first["clf"], second["clf"], digits.X_test
    ) and have_same_probabilities(first["clf"], second["again"], digits.X_test)
    assert have_same_probabilities(first["two_stage"], second["two_stage"], make_patterns()[0])
    assert [sorted(a + b) for a, b in zip(first["draws"], second["draws"])] == record_batches()
    expected, line_count = fit_with_freezers(tmp_path / "single_process")
    np.testing.assert_array_equal(first["freezers"][0], second["freezers"][0])
    np.testing.assert_allclose(first["freezers"][0], expected, atol=1e-4)
    assert (first["freezers"][1], second["freezers"][1]) == (line_count, 0)
    single_process = create_digits_classifier().fit(digits.X, digits.y)
    np.testing.assert_array_equal(first["clf"].class_counts_, single_process.class_counts_)
    assert first["clf"].score(digits.X_test, digits.y_test) == pytest.approx(
        single_process.score(digits.X_test, digits.y_test), abs=0.025
    )


if __name__ == "__main__":
    import sys

    run_rank(sys.argv[1])
