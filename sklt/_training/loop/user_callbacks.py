"""Validation and adaptation of the callbacks in `callbacks`."""

import copy
import warnings
from typing import Any

from skorch import callbacks as cb
from skorch.history import History

from ..._utils.callback_params import name_callbacks
from ..._utils.distributed import get_rank_and_world_size
from ..._utils.params import format_items

# The next two are matched by exact type, since a subclass may do anything.
#: These change only the weights and the history, both of which a stored stage holds.
_SIDE_EFFECT_FREE = (
    *(cb.BatchScoring, cb.EpochScoring, cb.PassthroughScoring, cb.EpochTimer, cb.EarlyStopping),
    *(cb.ParamMapper, cb.Freezer, cb.Unfreezer, cb.Initializer),
    *(cb.GradientNormClipping, cb.LRScheduler),
)
#: These only read the history, so a stored history can be replayed to them.
HISTORY_LOGGERS = (cb.PrintLog, cb.TensorBoard, cb.MlflowLogger, cb.NeptuneLogger, cb.SacredLogger)
LOGGERS = (*HISTORY_LOGGERS, cb.WandbLogger, cb.ProgressBar)


def filter_callbacks(callbacks: list[Any], callback_type: Any = object) -> list[Any]:
    """Return the instances of `callback_type` among callbacks and `(name, callback)` tuples."""
    unnamed = (item[1] if isinstance(item, tuple | list) else item for item in callbacks)
    return [callback for callback in unnamed if isinstance(callback, callback_type)]


def prepare_callbacks(callbacks: list[Any], has_validation: bool) -> list[tuple[str, Any]]:
    """Check the user's callbacks, and return the named instances that this rank runs."""
    prepared = []
    for name, callback in name_callbacks(callbacks):
        if isinstance(callback, type):
            callback = callback()
        _check_callback(name, callback, has_validation)
        # These mutate their parameters, which would break `clone` and the checkpoint key.
        if isinstance(callback, cb.ParamMapper | cb.MlflowLogger | cb.NeptuneLogger):
            callback = copy.copy(callback)
        writes_output = isinstance(callback, (*LOGGERS, cb.Checkpoint, cb.TrainEndCheckpoint))
        if callback is not None and not (writes_output and get_rank_and_world_size()[0] > 0):
            prepared.append((name, callback))
    return prepared


def _check_callback(name: str, callback: Any, has_validation: bool) -> None:
    if isinstance(callback, cb.InputShapeSetter):
        raise ValueError(
            f"Remove {name} from callbacks: the network is already built for the shape of X."
        )
    if isinstance(callback, cb.Checkpoint | cb.EarlyStopping | cb.LRScheduler):
        monitor = callback.monitor
        if not has_validation and monitor in ("valid_loss", "valid_loss_best"):
            alternative = monitor.replace("valid", "train")
            raise ValueError(
                f"The callback {name} has {monitor=}, but there is no validation set. Set "
                f"validation_fraction, pass X_val, or monitor {alternative!r}."
            )


def requires_training(callback: Any) -> bool:
    """Return whether a stage from `memory` would omit some of the callback's effects."""
    # MLflow's artifacts include the optimizer's state, which the cache does not hold.
    saves_artifacts = isinstance(callback, cb.MlflowLogger) and callback.create_artifact
    return saves_artifacts or type(callback) not in (*_SIDE_EFFECT_FREE, *HISTORY_LOGGERS)


def reports_batch_loss(callback: Any) -> bool:
    """Return whether a callback needs each batch's loss as a float, at the end of the batch."""
    return isinstance(callback, cb.ProgressBar) or getattr(callback, "log_on_batch_end", False)


def check_mlflow_runs(net: Any) -> None:
    if any(logger.run_ is None for logger in filter_callbacks(net.callbacks_, cb.MlflowLogger)):
        raise ValueError(
            "MlflowLogger has run=None, and this process has no active MLflow run. Fit within "
            "`with mlflow.start_run() as run`, and with n_jobs pass run=run and client too."
        )


class UserCallbackAdapter(cb.Callback):
    """Checks each Unfreezer, restores each LRScheduler on resuming, and releases resources."""

    def on_train_begin(self, net: Any, X: Any = None, y: Any = None, **_: Any) -> None:
        for unfreezer in filter_callbacks(net.callbacks_, cb.Unfreezer):
            _check_unfreezer(unfreezer, net)
        callbacks = filter_callbacks(net.callbacks_, cb.LRScheduler) if net.history else []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            replay_history(net, callbacks)
        self._replayed = [(callback, callback.lr_scheduler_) for callback in callbacks]

    def on_epoch_begin(self, net: Any, **_: Any) -> None:
        # Each LRScheduler has since created a new scheduler, which has only the epoch number.
        while self._replayed:
            callback, scheduler = self._replayed.pop()
            callback.lr_scheduler_ = scheduler

    def on_train_end(self, net: Any, X: Any = None, y: Any = None, **_: Any) -> None:
        # The user's callback would keep the optimizer, on its device, in every pickle.
        for callback in filter_callbacks(net.callbacks_, cb.LRScheduler):
            callback.initialize()
        # With close_after_train=False, nothing else would flush the writer of a clone.
        for callback in filter_callbacks(net.callbacks_, cb.TensorBoard):
            if not callback.close_after_train:
                callback.writer.flush()


def _check_unfreezer(unfreezer: cb.Unfreezer, net: Any) -> None:
    optimized = {w for each in net.optimizers for g in each.param_groups for w in g["params"]}
    weights = dict(unfreezer.filter_parameters(unfreezer.patterns, unfreezer.named_parameters(net)))
    frozen = [name for name, weight in weights.items() if weight not in optimized]
    if frozen or not weights:
        matched = f"the frozen weights {format_items(frozen)}" if frozen else "no parameter"
        raise ValueError(
            f"Unfreezer matches {matched}. It only reverts a Freezer: change its patterns, "
            "or use a trainable backbone, such as Pretrained(finetune='full')."
        )


def replay_history(net: Any, callbacks: list[Any]) -> None:
    """Call the callbacks' hooks for each batch and epoch that the history already holds."""

    def call_hook(hook: str, **arguments: Any) -> None:
        for callback in callbacks:
            getattr(callback, hook)(net, **arguments)

    stored_history, net.history = net.history, History()
    call_hook("on_train_begin", X=None, y=None)
    for row in stored_history:
        net.history.append({**row, "batches": []})
        for batch in row["batches"]:
            net.history[-1]["batches"].append(batch)
            call_hook("on_batch_end", training="train_loss" in batch)
        call_hook("on_epoch_end")
