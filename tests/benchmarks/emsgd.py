"""The MNIST experiment of Ma, Qian, Guo et al. 2020: ordinary against equal batches."""

from itertools import product

import matplotlib.pyplot as plt
import numpy as np

from sklt import LongTailImageClassifier
from sklt.backbones import LeNet5, SmallCNN

from .common import print_row

# The paper's exact counts are not available. These are ours, 10,000 images each.
DISTRIBUTIONS = {
    "balanced": [1000] * 10,
    "even digits": [1960, 40] * 5,
    "one digit": [5500] + [500] * 9,
    "linear": list(range(100, 2000, 200)),
}
NETWORKS = {
    "sigmoid": SmallCNN("sigmoid"),
    "tanh": SmallCNN("tanh"),
    "relu": SmallCNN("relu"),
    "lenet5": LeNet5(),
}
# The pairs for which the paper gives figures, each with its title in the plot.
REPORTED = {
    ("sigmoid", "even digits"): "Small sigmoid CNN; odd digits 49 times rarer",
    ("lenet5", "linear"): "LeNet-5; 100 to 1,900 images a digit",
}
SAMPLERS = {"emsgd": ("equal batches", "tab:blue"), "instance": ("ordinary batches", "tab:grey")}
PLAIN_SGD = {
    "loss": "cross_entropy",
    "augment": None,
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0,
    "weight_decay": 0,
    "schedule": "constant",
    "batch_size": 200,
}
STEPS_PER_EPOCH = 50
SHORT_STEP_COUNT = 500


def _compare_samplers(bench, network, distribution, steps):
    """Print both samplers' test accuracy, and return their validation curves."""
    X, y, X_test, y_test = bench.load_mnist(counts=DISTRIBUTIONS[distribution])
    scores, curves = [], {}
    for sampler in SAMPLERS:
        clf = LongTailImageClassifier(
            NETWORKS[network],
            sampler=sampler,
            max_epochs=steps // STEPS_PER_EPOCH,
            random_state=bench.seeds[0],
            **PLAIN_SGD,
        ).fit(X, y, X_val=X_test[:1000], y_val=y_test[:1000])
        scores.append(f"{sampler} {np.mean(clf.predict(X_test) == y_test):.2%}")
        curves[sampler] = np.array(clf.history_[:, "valid_balanced_accuracy"])
    print_row(network, distribution, f"{steps} steps", *scores)
    return curves


def plot_curves(bench):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    figure.suptitle("Equal batches learn imbalanced MNIST sooner", weight="bold")
    steps = np.arange(STEPS_PER_EPOCH, SHORT_STEP_COUNT + 1, STEPS_PER_EPOCH)
    for (pair, title), ax in zip(REPORTED.items(), axes):
        for sampler, curve in _compare_samplers(bench, *pair, SHORT_STEP_COUNT).items():
            label, colour = SAMPLERS[sampler]
            ax.plot(steps, curve, "o-", color=colour, label=label, markersize=4)
        ax.set(xlabel="SGD step", xlim=(0, None), ylim=(0, 1))
        ax.set_title(title, fontsize="medium")
        ax.grid(axis="y", alpha=0.3)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("balanced accuracy")
    axes[0].yaxis.set_major_formatter("{x:.0%}")
    axes[0].legend(loc="upper left", ncols=2, frameon=False)
    figure.savefig(bench.get_output_path("emsgd.png"), dpi=90)


def measure_short(bench):
    for network, distribution in product(NETWORKS, DISTRIBUTIONS):
        _compare_samplers(bench, network, distribution, SHORT_STEP_COUNT)


def measure_reported(bench):
    for network, distribution in REPORTED:
        _compare_samplers(bench, network, distribution, 20_000)


PARTS = [plot_curves, measure_short, measure_reported]
