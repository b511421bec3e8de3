"""skorch's loop, history and callbacks, around a step with no device synchronisation."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, EpochTimer, PassthroughScoring
from torch.utils.data import DataLoader, IterableDataset

from ..._model import Network, TagHead
from ..._utils.device import autocast
from ..._utils.distributed import (
    average_over_ranks,
    broadcast_from_rank_zero,
    broadcast_tensors,
    get_rank_and_world_size,
)
from ..._utils.seeds import fork_random_state
from ...backbones import Recipe
from ..config import TrainingConfig
from .checkpoints import CheckpointStore
from .data_loader import Batch, SampleDataset
from .graphed_step import GraphedStep, supports_graphs
from .optimizers import create_optimizers
from .step import TrainingStep
from .user_callbacks import (
    HISTORY_LOGGERS,
    check_mlflow_runs,
    filter_callbacks,
    replay_history,
    reports_batch_loss,
)


class Trainer(NeuralNetClassifier):
    """The `net` that callbacks get. It lasts for one stage."""

    history: Any

    def __init__(
        self, module: Network, *, recipe: Recipe, precision: str, seed: int, **params: Any
    ) -> None:
        self.recipe, self.precision, self.seed = recipe, precision, seed
        is_multilabel, n_classes = isinstance(module.head, TagHead), len(module.head.bias)
        defaults = {
            "lr": recipe.lr,
            "max_epochs": recipe.max_epochs,
            "batch_size": recipe.batch_size,
            # scikit-learn's scorers infer the type of target from `classes_`.
            "classes": np.tile([0, 1], (n_classes, 1)) if is_multilabel else np.arange(n_classes),
            "predict_nonlinearity": params["criterion"].probabilities,
            # skorch's callbacks print only if this is set. The default ones here never print.
            "verbose": int(get_rank_and_world_size()[0] == 0),
        }
        super().__init__(module, **{**defaults, **params})

    def run_stage(
        self,
        config: TrainingConfig,
        dataset_train: SampleDataset,
        dataset_valid: SampleDataset | None,
        checkpoints: CheckpointStore,
    ) -> None:
        """Train from the latest checkpoint, or from the start, to the last epoch."""
        self.train_split = lambda *_: (dataset_train, dataset_valid)
        self.callbacks.append(checkpoints)
        self.initialize()
        check_mlflow_runs(self)
        data_loader: Any = dataset_train.data_loader
        loggers = [each for _, each in self.callbacks_ if type(each) in HISTORY_LOGGERS]
        state = checkpoints.load_state(self)
        if state and state["finished"]:
            checkpoints.restore_state(self, state)
            replay_history(self, loggers)
            for logger in loggers:
                logger.on_train_end(self)
            return
        device = torch.device(self.device)
        self.step: Any = TrainingStep(self)
        if supports_graphs(self.module_, config, device):
            self.step = GraphedStep(self.step, device, bool(filter_callbacks(config.callbacks)))
        self.notify("on_train_begin", X=data_loader, y=data_loader.targets.y)
        if state:
            checkpoints.restore_state(self, state)
            replay_history(self, loggers)
        stoppers = filter_callbacks(self.callbacks_, EarlyStopping)
        try:
            # Callbacks such as Initializer draw from the global generators, equally on every rank.
            with fork_random_state(self.seed, device):
                self.fit_loop(data_loader, epochs=self.max_epochs - len(self.history))
        except KeyboardInterrupt:
            # skorch signals early stopping as Ctrl-C, and `partial_fit` would swallow both.
            if not any(stopper.misses_ == stopper.patience for stopper in stoppers):
                raise
        finally:
            self.step.release_memory()
            # It refers back to the net, which would keep the images until a garbage collection.
            del self.step
        self.notify("on_train_end", X=data_loader, y=data_loader.targets.y)
        for stopper in stoppers:
            if stopper.best_model_weights_ is not None:
                self.history.record("restored_epoch", stopper.best_epoch_)
        # Only the first rank runs a Checkpoint, which may have restored an earlier epoch.
        broadcast_tensors(self.module_.state_dict().values())
        self.history = broadcast_from_rank_zero(self.history)
        checkpoints.save_state(self, finished=True)

    def get_default_callbacks(self) -> list[Any]:
        return [
            ("epoch_timer", EpochTimer()),
            ("train_loss", PassthroughScoring("train_loss", on_train=True)),
        ]

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        """Return the stage's data loader, or wrap a dataset that a callback passes."""
        if isinstance(dataset, SampleDataset):
            return dataset.data_loader if training else dataset.X
        if isinstance(dataset, IterableDataset):
            return dataset
        return DataLoader(dataset, self.batch_size)

    def initialize_optimizer(self, triggered_directly: Any = None) -> Self:
        network, precision = self.module_, self.precision
        self.optimizers = create_optimizers(network, self.criterion_, self.recipe, precision)
        for name, optimizer in zip(("optimizer_", "head_optimizer_"), self.optimizers):
            setattr(self, name, optimizer)
        return self

    def run_single_epoch(
        self, iterator: Any, training: bool, prefix: str, step_fn: Callable[..., Any], **_: Any
    ) -> None:
        """As skorch's, but the losses are read from the device once, at the end."""
        if iterator is None:
            return
        start = len(self.history[-1]["batches"])
        # Dropout and custom functions draw from the global generators.
        seed = hash((self.seed, len(self.history), get_rank_and_world_size()[0])) % 2**31
        reads_each_loss = any(map(reports_batch_loss, filter_callbacks(self.callbacks_)))
        losses = []
        with fork_random_state(seed, torch.device(self.device)):
            for batch_index, batch in enumerate(iterator):
                self.notify("on_batch_begin", batch=batch, training=training)
                # Not at every step: traversing the modules costs as much as a small step.
                if batch_index == 0 or self.module_.training != training:
                    self.module_.train(training)
                step = step_fn(batch)
                self.history.record_batch(f"{prefix}_batch_size", len(batch.images))
                losses.append(step["loss"])
                loss = step["loss"].item() if reads_each_loss else step["loss"]
                self.history.record_batch(f"{prefix}_loss", loss)
                self.notify("on_batch_end", batch=batch, training=training, **step)

        records = self.history[-1]["batches"][start:]
        for record, loss in zip(records, average_over_ranks(torch.stack(losses)).tolist()):
            record[f"{prefix}_loss"] = loss
        self.history.record(f"{prefix}_batch_count", len(records))
        if training:
            # Each rank keeps its own BatchNorm statistics.
            broadcast_tensors(self.module_.buffers())
            self.history.record("lr", self.optimizer_.param_groups[0]["lr"])

    def train_step(self, batch: Batch, **fit_params: Any) -> dict[str, torch.Tensor]:
        loss, logits = self.step(batch)
        return {"loss": loss, "y_pred": logits}

    @torch.no_grad()
    def validation_step(self, batch: Batch, **fit_params: Any) -> dict[str, torch.Tensor]:
        images, y = batch
        scores = self.infer(images)
        return {"loss": self.criterion_.log_loss(scores, y), "y_pred": scores}

    def evaluation_step(self, batch: Any, training: bool = False) -> torch.Tensor:
        """As skorch's, but a loss module stays in training mode."""
        with torch.set_grad_enabled(training):
            self.module_.train(training)
            return self.infer(batch[0])

    def infer(self, x: Any, **fit_params: Any) -> torch.Tensor:
        device = torch.device(self.device)
        with autocast(device, self.precision):
            features = self.module_.encoder(torch.as_tensor(x, device=device))
        return self.module_.head.scores(self.module_.head(features))

    def predict(self, X: Any) -> np.ndarray:
        probabilities = self.predict_proba(X)
        is_multilabel = isinstance(self.module_.head, TagHead)
        return (probabilities >= 0.5).astype(int) if is_multilabel else probabilities.argmax(1)

    def save_params(self, *args: Any, **kwargs: Any) -> None:
        # safetensors rejects channels-last weights, and Checkpoint would suppress its error.
        with self.module_.register_state_dict_post_hook(_make_contiguous):
            super().save_params(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """Return a net for CPU prediction. The rest holds images, files and lambdas."""
        dropped = ["criterion", "criterion_", "optimizer_", "head_optimizer_", "optimizers"]
        dropped += ["module", "recipe", "step", "train_split", "callbacks"]
        return {
            **vars(self),
            **dict.fromkeys(dropped),
            "module_": copy.deepcopy(self.module_).cpu(),
            "device": "cpu",
            "precision": "float32",
            "callbacks_": [],
            "_trimmed_for_prediction": True,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # skorch's own reads pickled tensors with `weights_only=True`, which fails.
        self.__dict__.update(state)


def _make_contiguous(module: torch.nn.Module, state: dict[str, torch.Tensor], *_: Any) -> None:
    state.update({name: tensor.contiguous() for name, tensor in state.items()})
