"""Training state on disk: checkpoints, and the finished stages in `memory=`."""

import hashlib
import inspect
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from skorch.callbacks import Callback
from skorch.history import History

from ..._cache import compute_fingerprint, warn_unusable_directory
from ..._utils.atomic import write_file_atomically
from ..._utils.distributed import broadcast_from_rank_zero, get_rank_and_world_size
from ..config import TrainingConfig
from ..context import FitContext
from .user_callbacks import HISTORY_LOGGERS, LOGGERS, filter_callbacks, requires_training

type State = dict[str, Any]


class CheckpointStore(Callback):
    """One stage's files, named by a hash of everything that its training depends on."""

    def __init__(
        self,
        config: TrainingConfig,
        context: FitContext,
        callbacks: list[Any],
        get_inputs: Callable[[], Any],
    ) -> None:
        callbacks, (rank, world_size) = filter_callbacks(callbacks), get_rank_and_world_size()
        directories = [context.checkpoint] if context.checkpoint else []
        if context.cache and context.cache.directory and not any(map(requires_training, callbacks)):
            directories.append(context.cache.directory)
        self._paths: list[Path] = []
        self._is_resumable = context.checkpoint is not None
        if directories and rank == 0:
            keys = [_hash_callback(each) for each in callbacks if type(each) not in HISTORY_LOGGERS]
            strategies = (config.sampler, config.loss, config.early_stopping, *keys)
            platform = (context.device.type, world_size, str(torch.__version__))
            key = compute_fingerprint((get_inputs(), strategies, context.seed, platform))
            self._paths = [directory / f"{key[:32]}.state" for directory in directories]

    def load_state(self, net: Any) -> State | None:
        """Load the latest weights and history into `net`, and return the whole state."""
        state = broadcast_from_rank_zero(next(filter(None, map(read_state, self._paths)), None))
        if state:
            net.module_.load_state_dict(state["network"])
            # A Freezer's effect is in no state dict.
            for name, weight in net.get_all_learnable_params():
                weight.requires_grad_(state["requires_grad"][name])
            net.history = History(json.loads(state["history"]))
        return state

    def restore_state(self, net: Any, state: State) -> None:
        """Restore the rest of a checkpoint's state, once the callbacks have started."""
        if "optimizers" not in state:
            return
        for optimizer, saved in zip(net.optimizers, state["optimizers"]):
            optimizer.load_state_dict(saved)
        net.criterion_.load_state_dict(state["criterion"])
        net.criterion_.state.memory.update(
            {k: v.to(net.device) for k, v in state["memory"].items()}
        )
        if not state["finished"]:
            for name, callback in net.callbacks_:
                vars(callback).update(state["callbacks"].get(name, {}))

    def on_epoch_end(self, net: Any, **_: Any) -> None:
        if self._is_resumable:
            self.save_state(net, finished=False)

    def save_state(self, net: Any, finished: bool) -> None:
        # The cache holds only finished stages.
        paths = self._paths if finished else self._paths[:1]
        if not paths:
            return
        state = {
            "finished": finished,
            "network": net.module_.state_dict(),
            "requires_grad": {name: w.requires_grad for name, w in net.get_all_learnable_params()},
            "history": json.dumps(net.history.to_list(), default=_to_json_value),
        }
        if self._is_resumable:
            state |= {
                "optimizers": [optimizer.state_dict() for optimizer in net.optimizers],
                "criterion": net.criterion_.state_dict(),
                "memory": net.criterion_.state.memory,
                "callbacks": {name: _get_callback_state(each) for name, each in net.callbacks_},
            }
        buffer = io.BytesIO()
        torch.save(state, buffer)
        content = hashlib.sha256(buffer.getbuffer()).digest() + buffer.getvalue()
        for path in paths:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file_atomically(path, content)
            except OSError as error:
                warn_unusable_directory(path.parent, error)


def read_state(path: Path) -> State | None:
    """Return a file's state, or None if there is none, or it is unreadable or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        return None
    return torch.load(io.BytesIO(content[32:]), map_location="cpu", weights_only=True)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _hash_callback(callback: Any) -> str:
    """Return a hash of a callback's code and params, without its accumulated state."""
    cls = type(callback)
    # A logger's params are open files and connections, which differ in every process.
    if isinstance(callback, LOGGERS):
        return compute_fingerprint(cls, follow_globals=False)
    if cls.__module__.startswith("skorch."):
        return compute_fingerprint((cls, {k: v for k, v in vars(callback).items() if k[-1] != "_"}))
    params = {name: getattr(callback, name, None) for name in inspect.signature(cls).parameters}
    params = {k: v for k, v in params.items() if not isinstance(v, list | dict | set)}
    return compute_fingerprint((cls, params), follow_globals=False)


def _get_callback_state(callback: Any) -> State:
    """Return the fitted scalars and state dicts of a callback such as EarlyStopping."""
    state: State = {}
    # A logger starts a new output, such as a table with its header.
    if isinstance(callback, LOGGERS):
        return state
    for name, value in vars(callback).items():
        is_state_dict = isinstance(value, dict) and all(map(torch.is_tensor, value.values()))
        if name.endswith("_") and (is_state_dict or isinstance(value, int | float)):
            state[name] = float(value) if isinstance(value, float) else value
    return state
