"""Every strategy on CIFAR-10-LT at one short budget, and what each adds to a step."""

import time

import numpy as np
from skorch.callbacks import Callback

from sklt import LongTailImageClassifier, augment
from sklt.backbones import FastNet
from sklt.losses import LOSSES, ClassBalanced
from sklt.rebalance import REBALANCERS
from sklt.samplers import SAMPLERS

from .common import evaluate_estimator, format_accuracies, measure_seconds, print_row

STEPS = [
    cls()
    for cls in vars(augment).values()
    if isinstance(cls, type) and augment.Step in cls.__mro__[1:]
]


def measure_accuracy(bench):
    data = bench.load_cifar(10)
    base = {
        "backbone": FastNet(0.5),
        "max_epochs": 6,
        "loss": "cross_entropy",
        "random_state": bench.seeds[0],
    }
    choices = [("loss", name) for name in LOSSES] + [("loss", ClassBalanced(base="focal"))]
    choices += [("sampler", name) for name in SAMPLERS if name != "instance"]
    choices += [("rebalance", name) for name in REBALANCERS]
    choices += [("augment", name) for name in augment.AUGMENTATIONS]
    for parameter, value in choices:
        result = evaluate_estimator(LongTailImageClassifier(**{**base, parameter: value}), *data)
        print_row(parameter, value, *format_accuracies(result), f"{result.seconds:.0f} s")


class StepTimer(Callback):
    def initialize(self):
        self.timestamps_ = []
        return self

    def on_train_begin(self, net, **kwargs):
        self.timestamps_.append(time.perf_counter())

    def on_batch_end(self, net, **kwargs):
        self.timestamps_.append(time.perf_counter())


def measure_step_cost(bench):
    """The fastest of seven steps with each strategy, between two of plain cross-entropy."""
    X, y, _, _ = bench.load_cifar(10)
    rows = np.random.default_rng(0).permutation(len(y))[: 7 * 256]

    def measure_step(**params):
        timer = StepTimer()
        params = {"loss": "cross_entropy", "augment": None, **params}
        LongTailImageClassifier(
            "fastnet", max_epochs=1, batch_size=256, callbacks=[timer], **params
        ).fit(X[rows], y[rows])
        return np.diff(timer.timestamps_).min()

    mixing_steps = [augment.Mixup(), augment.CutMix(p=1.0), augment.CMO(p=1.0), augment.TailMix()]
    measure_step()
    for parameter, values in [
        ("sampler", SAMPLERS),
        ("loss", LOSSES),
        ("augment", STEPS + mixing_steps),
    ]:
        before = measure_step()
        times = {str(value): measure_step(**{parameter: value}) for value in values}
        baseline = (before + measure_step()) / 2
        print_row(
            parameter,
            f"plain step {baseline * 1e3:.0f} ms",
            ", ".join(f"{k} {t / baseline - 1:+.0%}" for k, t in times.items()),
        )


def measure_ten_million_rows(bench):
    frequencies = np.geomspace(1, 0.01, 10_000)
    y = np.random.default_rng(0).choice(10_000, 10_000_000, p=frequencies / frequencies.sum())
    for name, create_sampler in SAMPLERS.items():
        if name != "smote":
            elapsed = measure_seconds(lambda: sum(1 for _ in create_sampler().batches(y, 1024)))  # noqa: B023
            print_row(name, f"{elapsed:.1f} s")


PARTS = [measure_accuracy, measure_step_cost, measure_ten_million_rows]
