"""Accuracy against training time, from scratch."""

import json

import matplotlib.pyplot as plt
import numpy as np

from sklt import LongTailImageClassifier
from sklt.backbones import FastNet
from sklt.datasets import make_long_tail

from ..helpers.drawings import create_flat_colour_generator, make_arrows, make_slanted_arrows
from .common import evaluate_estimator, format_accuracies, print_row

PUBLISHED = {
    10: {"LDAM-DRW": 77.0, "MiSLAS": 82.5, "ProCo, 200 epochs": 85.9, "GLMC with MaxNorm": 89.6},
    100: {"LDAM-DRW": 42.0, "MiSLAS": 47.0, "ProCo, 400 epochs": 54.2, "GLMC with MaxNorm": 58.4},
}


def _measure_budget(bench, name, class_count, **params):
    data, points = bench.load_cifar(class_count), []
    for seed in bench.seeds:
        # Added memory is valid only for a process's first fit, so B is measured after it.
        clf = LongTailImageClassifier(random_state=seed, **params)
        result = evaluate_estimator(clf, *data)
        # A resumed fit includes the epochs in its checkpoint.
        result.seconds = max(result.seconds, sum(clf.history_[:, "dur"]))
        points.append((result.seconds, 100 * result.balanced_accuracy))
        print_row(
            f"CIFAR-{class_count}-LT, seed {seed}",
            *format_accuracies(result),
            f"calibration error {result.calibration_error:.3f}",
            bench.format_cost(result.seconds),
            f"+{result.megabytes:.0f} MB",
        )
    elapsed, accuracy = np.mean(points, 0)
    print_row(f"CIFAR-{class_count}-LT, mean", f"{accuracy:.2f}%", bench.format_cost(elapsed))
    point = [elapsed / bench.B, accuracy, name]
    bench.get_output_path(f"cifar{class_count}_{name}.json").write_text(json.dumps(point))


def measure_cifar10(bench):
    _measure_budget(bench, "usual", 10, backbone="fastnet")


def measure_cifar100(bench):
    _measure_budget(bench, "usual", 100, backbone="fastnet")


def measure_quick(bench):
    for class_count in PUBLISHED:
        _measure_budget(bench, "quick", class_count, backbone=FastNet(0.5), max_epochs=13)


def _measure_long_run(bench, class_count):
    backbone, directory = FastNet(2, experts=4, depth=2), bench.get_output_path("checkpoints")
    _measure_budget(
        bench, "long", class_count, backbone=backbone, max_epochs=80, checkpoint=directory
    )


def measure_long10(bench):
    _measure_long_run(bench, 10)


def measure_long100(bench):
    _measure_long_run(bench, 100)


def plot_results(bench):
    """Draw the results that the other parts have left in the output directory."""
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for ax, (class_count, papers) in zip(axes, PUBLISHED.items()):
        files = bench.out.glob(f"cifar{class_count}_*.json")
        points = sorted(json.loads(file.read_text()) for file in files)
        ax.plot([point[0] for point in points], [point[1] for point in points], "o-")
        for *position, name in points:
            ax.annotate(name, position, (4, -12), textcoords="offset points", color="C0")
        for paper, accuracy in papers.items():
            ax.axhline(accuracy, color="grey", linestyle=":")
            ax.annotate(paper, (0.11, accuracy), color="grey", va="bottom")
        ax.set(xscale="log", xlim=(0.1, 30), xlabel="Time to fit, in epochs of stock skorch (B)")
        ax.set(title=f"CIFAR-{class_count}-LT", ylabel="Balanced accuracy, %")
        ax.margins(y=0.08)
    figure.savefig(bench.get_output_path("accuracy_for_time.png"), dpi=110)


def measure_other_splits(bench):
    """Class orders and factors that nothing was tuned on, with and without experts.

    The two files swap roles, since only the test file has enough of every class.
    """
    X_test, y_test, X, y = bench.load_cifar(10)
    rng = np.random.default_rng(0)
    for factor in (20, 200):
        order = rng.permutation(10)
        data = (*make_long_tail(X, order[y], factor), X_test, order[y_test])
        for backbone in (FastNet(), FastNet(experts=1)):
            clf = LongTailImageClassifier(backbone, random_state=bench.seeds[0])
            result = evaluate_estimator(clf, *data)
            name = f"factor {factor}, {len(data[1])} images"
            error = f"calibration error {result.calibration_error:.3f}"
            print_row(name, backbone, *format_accuracies(result), error, f"{result.seconds:.0f} s")


def measure_other_images(bench):
    """Labels that a random operation could change, and images unlike CIFAR's."""

    def draw_data(draw, **options):
        return (
            *draw([6000, 3000, 600, 60], seed=0, **options),
            *draw([200] * 4, seed=1, **options),
        )

    greys = [[level] * 3 for level in (100, 115, 130, 145)]
    tints = [[140, 120, 120], [120, 140, 120], [120, 120, 140], [127] * 3]
    for name, data in [
        ("Arrows that mirror each other", draw_data(make_arrows)),
        ("Arrows 12° apart", draw_data(make_slanted_arrows)),
        ("Brightness alone", draw_data(create_flat_colour_generator(greys))),
        ("Colour alone", draw_data(create_flat_colour_generator(tints))),
        ("MNIST-LT", bench.load_mnist(imbalance_factor=100)),
        ("plankton_lt", bench.load_plankton()),
    ]:
        clf = LongTailImageClassifier("fastnet", random_state=bench.seeds[0])
        result = evaluate_estimator(clf, *data)
        operations = f"operations on {clf.recipe_.operations:.0%}"
        print_row(name, *format_accuracies(result), operations, f"{result.seconds:.0f} s")


PARTS = [measure_cifar10, measure_cifar100, measure_other_images]
ON_REQUEST = [measure_quick, measure_long10, measure_long100, measure_other_splits, plot_results]
