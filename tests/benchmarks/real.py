"""The defaults on real data, beside frozen features, time limits and fastai."""

import json
import os
import subprocess
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from sklt import LongTailImageClassifier
from sklt._utils.device import has_bfloat16, resolve_device
from sklt.backbones import Pretrained

from ..helpers.drawings import make_arrows, make_coloured_shapes, make_glyphs
from .common import HARD_SETS, NotMeasured, evaluate_estimator, print_row

COLUMNS = ("Data", "Plan", "Accuracy", "Tail", "Calibration error", "Fit", "Details")
GROUPED_SETS = ("steel_defects", "skin_lesions", "sound_spectrograms", "tiles")
TIME_LIMIT_SETS = ("steel_defects", "sound_spectrograms")
TIME_LIMITS = (30, 60, 120, 240, 480)


def _describe_plan(clf):
    finetune, recipe = getattr(clf.backbone_, "finetune", None), clf.recipe_
    size = "×".join(map(str, recipe.image_size))
    if finetune == "none":
        return f"Frozen features, {clf.backbone_.pooling}, at {size} px"
    method = f"{finetune}, {clf.backbone_.pooling}" if finetune else type(clf.backbone_).__name__
    return f"{method}, {recipe.max_epochs} epochs at {size} px"


def _measure_fits(bench, name, backbone="auto", data=None, **params):
    """Print a row for each seed, and return the mean balanced accuracy."""
    data, groups = (data, None) if data else bench.load_real_set(name)
    scores = []
    for seed in bench.seeds:
        clf = LongTailImageClassifier(backbone, random_state=seed, **params)
        result = evaluate_estimator(clf, *data, groups=groups)
        scores.append(result.balanced_accuracy)
        if clf.time_limit:
            cost = f"{result.seconds:.0f} s = {result.seconds / clf.time_limit:.2f} of the limit"
        else:
            cost = bench.format_cost(result.seconds)
        print_row(
            f"{name}, time_limit={clf.time_limit}" if clf.time_limit else name,
            _describe_plan(clf),
            f"{result.balanced_accuracy:.1%}",
            f"{result.tail_accuracy:.1%}",
            f"{result.calibration_error:.3f}",
            cost,
            f"{sum(clf.history_[:, 'dur']) / result.seconds:.0%} in epochs, "
            f"+{result.megabytes:.0f} MB, {clf.recipe_.resize}, {clf.recipe_.evidence}",
        )
    return np.mean(scores)


def measure_steel(bench):
    _measure_fits(bench, "steel_defects")


def measure_skin(bench):
    _measure_fits(bench, "skin_lesions")


def measure_sound(bench):
    _measure_fits(bench, "sound_spectrograms")


def measure_tiles(bench):
    _measure_fits(bench, "tiles")


def measure_plankton(bench):
    _measure_fits(bench, "plankton_lt")


def measure_clothing(bench):
    _measure_fits(bench, "clothing_lt")


def measure_flowers(bench):
    _measure_fits(bench, "flowers_lt")


def measure_cifar100(bench):
    _measure_fits(bench, "cifar100")


def measure_cifar10(bench):
    _measure_fits(bench, "cifar10")


def measure_frozen(bench):
    """`backbone="pretrained"` on the five hard sets."""
    scores = [_measure_fits(bench, name, "pretrained") for name in HARD_SETS]
    print_row("Mean", "Frozen features", f"{np.mean(scores):.1%}")


def measure_time_limit(bench):
    """Plot accuracy against `time_limit` into time_limit.png. A rejected limit has no point."""
    figure, ax = plt.subplots(figsize=(6, 3.4), layout="constrained")
    for name in TIME_LIMIT_SETS:
        scores = np.full(len(TIME_LIMITS), np.nan)
        for index, time_limit in enumerate(TIME_LIMITS):
            try:
                scores[index] = _measure_fits(bench, name, time_limit=time_limit)
            except ValueError as error:
                if "time_limit" not in str(error):
                    raise
                print_row(f"{name}, {time_limit=}", error)
        ax.plot(TIME_LIMITS, scores, "o-", label=name)
    ax.set(xscale="log", xlabel="time_limit, seconds", ylabel="Balanced accuracy")
    ax.set_xticks(TIME_LIMITS, TIME_LIMITS)
    ax.minorticks_off()
    ax.yaxis.set_major_formatter("{x:.1%}")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(bench.get_output_path("time_limit.png"), dpi=110)


def measure_drawings(bench):
    """Classes that mirror each other, differ only in colour, or differ in small marks."""
    for draw, side, counts in [
        (make_arrows, 32, [200, 60, 20, 8]),
        (make_coloured_shapes, 32, [200, 60, 20, 8]),
        (make_glyphs, 80, [120, 70, 40, 25, 15, 10]),
    ]:
        data = (*draw(counts, side), *draw([100] * len(counts), side, seed=1))
        _measure_fits(bench, draw.__name__, data=data)


def measure_convnext(bench):
    """The network of the fastai peer."""
    for name in GROUPED_SETS:
        _measure_fits(bench, name, Pretrained("convnext_tiny.fb_in22k", finetune="auto"))


def measure_vit_b(bench):
    _measure_fits(bench, "cifar100", Pretrained("vit_base_patch14_dinov2.lvd142m", finetune="auto"))


def measure_fastai(bench):
    if "FASTAI_PYTHON" not in os.environ:
        raise NotMeasured("set FASTAI_PYTHON to an interpreter that has fastai and timm")
    precision = "bfloat16" if has_bfloat16(resolve_device("auto")) else "float32"
    command = [os.environ["FASTAI_PYTHON"], Path(__file__).with_name("fastai_peer.py")]
    command += [f"--seed={bench.seeds[0]}", f"--precision={precision}"]
    for name in GROUPED_SETS:
        output = subprocess.check_output([*command, bench.data / name], text=True)
        result = json.loads(output.splitlines()[-1])
        accuracy, cost = f"{result['accuracy']:.1%}", bench.format_cost(result["seconds"])
        print_row(name, f"fastai, {precision}", accuracy, "", "", cost, "")


PARTS = [measure_steel, measure_skin, measure_sound, measure_tiles, measure_plankton]
PARTS += [measure_clothing, measure_flowers, measure_cifar100, measure_cifar10]
ON_REQUEST = [measure_frozen, measure_time_limit, measure_drawings]
ON_REQUEST += [measure_convnext, measure_vit_b, measure_fastai]
