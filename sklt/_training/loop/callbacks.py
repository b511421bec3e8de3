"""The default callbacks: schedule, divergence check, validation scores and progress bar."""

import math
from typing import Any

import torch
from skorch.callbacks import Callback, EarlyStopping, LRScheduler
from skorch.utils import noop

from ..._utils.distributed import broadcast_from_rank_zero
from ..._utils.params import check_number
from ..._utils.progress import create_progress_bar
from ...backbones import Recipe
from ...backbones._recipe import SCHEDULES
from ..config import TrainingConfig
from .user_callbacks import UserCallbackAdapter, filter_callbacks


def create_callbacks(
    config: TrainingConfig, recipe: Recipe, user_callbacks: list[Any]
) -> list[Any]:
    """Return the callbacks that write the history, then the user's, then early stopping."""
    if recipe.schedule != "constant" and filter_callbacks(user_callbacks, LRScheduler):
        raise ValueError(
            f"An LRScheduler callback and schedule={recipe.schedule!r} would both set the "
            "learning rate. Pass schedule='constant' with the callback."
        )
    callbacks = [_LRSchedule(), UserCallbackAdapter(), _DivergenceCheck(), _ValidationScoring()]
    callbacks += user_callbacks
    if config.early_stopping:
        is_automatic = config.early_stopping is True
        # Much of the gain comes late, as the learning rate decays: a low patience would miss it.
        patience = max(5, recipe.max_epochs // 4) if is_automatic else config.early_stopping
        monitor = f"valid_{config.task.targets_class.score_name}"
        callbacks.append(_ScoreEarlyStopping(monitor, patience, is_automatic))
    return callbacks


def make_divergence_error(recipe: Recipe, reason: str) -> ValueError:
    return ValueError(
        f"Training diverged with lr={recipe.lr}: {reason}. Lower lr or pass "
        "lr='auto', and check that any custom loss or augmentation returns finite values."
    )


class _ScoreEarlyStopping(EarlyStopping):
    """`early_stopping`. If `is_automatic`, it ignores a validation set that is too small."""

    def __init__(self, monitor: str, patience: int, is_automatic: bool) -> None:
        super().__init__(
            monitor, patience, 0, "abs", lower_is_better=False, sink=noop, load_best=True
        )
        self.is_automatic = is_automatic

    def on_epoch_end(self, net: Any, dataset_valid: Any = None, **_: Any) -> None:
        if dataset_valid and (not self.is_automatic or dataset_valid.targets.can_rank_models()):
            super().on_epoch_end(net)


class _LRSchedule(Callback):
    """Sets the learning rates before each step. A constant schedule follows any LRScheduler."""

    def on_train_begin(self, net: Any, X: Any = None, y: Any = None, **_: Any) -> None:
        self._batch_count = len(X)
        # Not the groups' "initial_lr", which some schedulers overwrite.
        self._base_lrs = [[group["lr"] for group in each.param_groups] for each in net.optimizers]

    def on_batch_begin(self, net: Any, batch: Any = None, training: Any = None, **_: Any) -> None:
        if not training:
            return
        schedule, optimizers = net.recipe.schedule, list(zip(net.optimizers, self._base_lrs))
        if schedule == "constant":
            main_optimizer, base_lrs = optimizers.pop(0)
            factor = main_optimizer.param_groups[0]["lr"] / base_lrs[0]
        else:
            batch_index = len(net.history[-1]["batches"]) - 1
            progress = (len(net.history) - 1 + batch_index / self._batch_count) / net.max_epochs
            factor = float(SCHEDULES.get(schedule, schedule)(progress))
            check_number(f"schedule({progress:.3f})", factor, 0)
        for optimizer, base_lrs in optimizers:
            for group, base_lr in zip(optimizer.param_groups, base_lrs):
                group["lr"] = base_lr * factor


class _DivergenceCheck(Callback):
    def on_epoch_end(self, net: Any, **_: Any) -> None:
        first, last = net.history[0]["batches"][0]["train_loss"], net.history[-1]["train_loss"]
        # Training often recovers from an early spike, so only the last epoch is checked strictly.
        max_ratio = 20 if len(net.history) == net.max_epochs else 1e4
        if not math.isfinite(last) or last > max_ratio * max(abs(first), 1):
            raise make_divergence_error(net.recipe, f"the loss rose from {first:.3g} to {last:.3g}")

    def on_train_end(self, net: Any, X: Any = None, y: Any = None, **_: Any) -> None:
        if not all(w.isfinite().all() for w in net.module_.parameters() if w.requires_grad):
            raise make_divergence_error(net.recipe, "the weights contain NaN or infinity")


class _ValidationScoring(Callback):
    """Records the class-balanced log loss and score on the validation set."""

    def on_epoch_begin(self, net: Any, **_: Any) -> None:
        self._logits: list[torch.Tensor] = []

    def on_batch_end(self, net: Any, batch: Any = None, training: Any = None, **step: Any) -> None:
        if not training:
            self._logits.append(step["y_pred"])

    def on_epoch_end(
        self, net: Any, dataset_train: Any = None, dataset_valid: Any = None, **_: Any
    ) -> None:
        if dataset_valid is None:
            return
        targets, logits = dataset_valid.targets, torch.cat(self._logits).cpu().numpy()
        self._logits = []
        names = ["valid_loss", f"valid_{targets.score_name}"]
        values = [targets.compute_log_loss(logits), targets.compute_score(logits)]
        for name, value, sign in zip(names, broadcast_from_rank_zero(values), [-1, 1]):
            is_best = all(sign * value > sign * row[name] for row in net.history if name in row)
            net.history.record(name, value)
            net.history.record(f"{name}_best", is_best)


class TrainingProgressBar(Callback):
    """One progress bar for all epochs, so that the estimated time is that of the whole stage."""

    def __init__(self, verbose: Any) -> None:
        self.verbose = verbose
        self._bar: Any = None

    def on_train_begin(self, net: Any, X: Any = None, y: Any = None, **_: Any) -> None:
        initial, total = len(X) * len(net.history), len(X) * net.max_epochs
        self._bar = create_progress_bar(self.verbose, "Training", total, "step", initial)

    def on_batch_end(self, net: Any, batch: Any = None, training: Any = None, **_: Any) -> None:
        if training:
            self._bar.update()

    def on_epoch_end(self, net: Any, dataset_valid: Any = None, **_: Any) -> None:
        row = net.history[-1]
        text = f"epoch {row['epoch']}/{net.max_epochs}, loss {row['train_loss']:.3f}"
        if dataset_valid is not None:
            text += f", validation {row['valid_' + dataset_valid.targets.score_name]:.1%}"
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
