"""The time of each public call, on a small and a large input, beside its peer."""

import tempfile
import timeit
from functools import partial
from pathlib import Path
from time import process_time

import matplotlib.pyplot as plt
import numpy as np
import torch
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from sklearn.base import clone
from torchvision.transforms import v2

import sklt
from sklt import (
    BalancedEnsembleClassifier,
    LongTailImageClassifier,
    augment,
    inspection,
    plot,
    samplers,
)
from sklt.backbones import Pretrained
from sklt.datasets import load_image_folder
from sklt.metrics import long_tail_report
from sklt.model_selection import compare_strategies
from sklt.preprocessing import ImageFlattener
from sklt.rebalance import REBALANCERS

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import run_python, save_random_weights
from .common import measure_seconds, print_row


def _time_call(function, repeats=3):
    return f"{measure_seconds(function, repeats) * 1e3:.1f} ms"


def _compare_with_peer(name, ours, theirs, repeats=3):
    own, peer = measure_seconds(ours, repeats), measure_seconds(theirs, repeats)
    print_row(
        name, f"sklt {own * 1e3:.1f} ms", f"peer {peer * 1e3:.1f} ms", f"{peer / own:.1f}× as fast"
    )


def measure_imports(bench):
    for statement in ("import sklt", "from sklt import LongTailImageClassifier"):
        code = f"from time import time; t = time(); {statement}; print(time() - t)"
        code = f"import torch, sklearn.base; {code}"
        print_row(
            statement, f"+{min(float(run_python('-c', code).stdout) for _ in range(2)):.2f} s"
        )


def measure_fitting_and_predicting(bench):
    small, (X, y) = make_patterns(), make_patterns((1500, 400, 100), (28, 36, 3))
    print_row(
        "tiny fit, 88 images of 8 px", _time_call(lambda: LongTailImageClassifier().fit(*small), 2)
    )
    print_row(
        "ensemble of 8 linear members",
        _time_call(
            lambda: BalancedEnsembleClassifier(LongTailImageClassifier("linear")).fit(*small), 1
        ),
    )
    with tempfile.TemporaryDirectory() as directory:
        clf = LongTailImageClassifier(max_epochs=1, loss="cross_entropy", memory=directory).fit(
            X, y
        )
        for name in REBALANCERS:
            print_row(
                f"{name} on a cached first stage",
                _time_call(lambda name=name: clf.set_params(rebalance=name).fit(X, y), 2),
            )
        clf = LongTailImageClassifier(max_epochs=1).fit(X[::4], y[::4])
        paths, file = write_class_directories(Path(directory), X, y), Path(directory, "model.sklt")
        module, image = clf.as_torch_module().network, torch.rand(1, 3, 28, 36)
        _compare_with_peer(
            "one image, against the bare forward pass",
            lambda: clf.predict(X[:1]),
            lambda: module(image),
            200,
        )
        print_row("one file", _time_call(lambda: clf.predict(paths[:1]), 50))
        print_row(
            "2,000 images",
            "array " + _time_call(lambda: clf.predict(X), 2),
            "files " + _time_call(lambda: clf.predict(paths), 2),
        )
        print_row(
            "save", _time_call(lambda: clf.save(file)), "load", _time_call(lambda: sklt.load(file))
        )


def _list_public_calls(directory, counts, side):
    """Return calls by name. The models are tiny, so that sklt's own overhead dominates."""
    X, y = make_patterns(counts, (side, side + 4, 3))
    paths, file = (
        write_class_directories(directory / "images", X, y, ".jpg"),
        directory / "model.sklt",
    )
    groups, tags = np.arange(len(y)) // 2, np.column_stack([y == 0, y > 0, y == 2])
    backbone = Pretrained("test_vit", weights=save_random_weights(directory, "test_vit")[1])
    params = {"image_size": 32, "random_state": 0}
    frozen = LongTailImageClassifier(backbone, **params).fit(paths, y)
    tuned = clone(frozen).set_params(backbone__finetune="full", max_epochs=1)
    linear = LongTailImageClassifier("linear", max_epochs=2, random_state=0)
    probabilities = frozen.predict_proba(paths)
    return {
        "fit, linear": lambda: linear.fit(X, y),
        "fit, linear, groups": lambda: linear.fit(X, y, groups=groups),
        "fit, linear, 16 bits": lambda: linear.fit(X.astype(np.uint16) * 16, y),
        "fit, frozen, files": lambda: frozen.fit(paths, y),
        "fit, tuned, files": lambda: tuned.fit(paths, y),
        "fit, tagger": lambda: sklt.LongTailImageTagger(backbone, **params).fit(X, tags),
        "predict_proba, one image": lambda: frozen.predict_proba(X[:1]),
        "predict_proba, array": lambda: frozen.predict_proba(X),
        "predict_proba, files": lambda: frozen.predict_proba(paths),
        "score_samples": lambda: frozen.score_samples(X),
        "embed": lambda: frozen.embed(X),
        "save": lambda: frozen.save(file),
        "load": lambda: sklt.load(file),
        "load_image_folder": lambda: load_image_folder(directory / "images"),
        "ImageFlattener": lambda: ImageFlattener().fit_transform(paths),
        "near_duplicates": lambda: inspection.near_duplicates(paths),
        "heat_maps": lambda: inspection.heat_maps(frozen, X[::20]),
        "audit": lambda: inspection.audit(frozen, X, y, groups),
        "ConformalClassifier": lambda: sklt.ConformalClassifier(frozen, recall=0.6).fit(X, y),
        "compare_strategies": lambda: compare_strategies(frozen, X, y, [{}, {"loss": "focal"}]),
        "long_tail_report": lambda: long_tail_report(y, y[::-1], y, y_proba=probabilities),
    }


def measure_public_calls(bench):
    """CPU time, so that two releases can be compared on a busy machine."""
    for counts, side, repeats in [((60, 20, 8), 16, 2), ((1200, 300, 60), 32, 1)]:
        with tempfile.TemporaryDirectory() as directory:
            for name, call in _list_public_calls(Path(directory), counts, side).items():
                elapsed = min(timeit.repeat(call, timer=process_time, repeat=repeats, number=1))
                print_row(f"{name}, {sum(counts)} images", f"{elapsed * 1e3:.1f} ms")


def measure_resamplers(bench):
    peers = {"over": RandomOverSampler(), "under": RandomUnderSampler(), "smote": SMOTE()}
    for counts, side in [((60, 20, 8), 8), ((6000, 1500, 400, 100), 24)]:
        X, y = make_patterns(counts, (side, side, 3))
        X = X.reshape(len(y), -1).astype(np.float32)
        for name, create_sampler in samplers.SAMPLERS.items():
            ours = partial(create_sampler().fit_resample, X, y)
            if name in peers:
                _compare_with_peer(
                    f"{name}, {len(y)} rows", ours, partial(peers[name].fit_resample, X, y)
                )
            else:
                print_row(f"{name}, {len(y)} rows", _time_call(ours))


def measure_augmentations(bench):
    for n, side in [(256, 32), (32, 224)]:
        images = torch.rand(n, side, side, 3).permute(0, 3, 1, 2)
        rotation = v2.RandomChoice(
            [v2.Lambda(partial(torch.rot90, k=k, dims=(1, 2))) for k in range(4)]
        )
        for ours, theirs in [
            (augment.HorizontalFlip(), v2.RandomHorizontalFlip()),
            (augment.VerticalFlip(), v2.RandomVerticalFlip()),
            (augment.Rotate90(), rotation),
            (augment.Dihedral(), v2.Compose([rotation, v2.RandomHorizontalFlip()])),
            (augment.RandomCrop(), v2.RandomCrop(side, side // 8, padding_mode="reflect")),
            (augment.RandomScale(), v2.RandomAffine(0, scale=(0.8, 1.25), interpolation=2)),
            (augment.ColorJitter(), v2.ColorJitter(0.2, 0.2, 0.2)),
            (augment.Blur(), v2.RandomApply([v2.GaussianBlur(9, (0.1, 1.5))])),
            (augment.GaussianNoise(), v2.GaussianNoise(sigma=0.05)),
            (augment.Cutout(), v2.RandomErasing(1.0)),
        ]:
            per_image = partial(
                lambda step, batch: torch.stack([step(image) for image in batch]), theirs, images
            )
            _compare_with_peer(
                f"{type(ours).__name__}, {n} of {side} px", partial(ours, images), per_image
            )


def measure_reports(bench):
    rng = np.random.default_rng(0)
    for n, n_classes in [(500, 10), (200_000, 1000)]:
        y, predicted = rng.integers(n_classes, size=(2, n))
        print_row(
            f"report, {n} rows of {n_classes} classes",
            _time_call(partial(long_tail_report, y, predicted, y), 1),
        )
        for draw in (plot.class_accuracy, plot.confusion_matrix):
            print_row(
                draw.__name__,
                _time_call(lambda a=(y, predicted, y), draw=draw: draw(*a).figure.canvas.draw(), 1),
            )
            plt.close("all")


PARTS = [
    measure_imports,
    measure_fitting_and_predicting,
    measure_public_calls,
    measure_resamplers,
    measure_augmentations,
    measure_reports,
]
