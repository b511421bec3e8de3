"""One stage of training: a network, a sampler and a loss, run to the last epoch."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from skorch.callbacks import Callback

from ..._cache import compute_fingerprint
from ..._images import BatchLoader
from ..._model import Head, Network
from ..._targets import Targets
from ..._utils.distributed import check_ranks_match, get_rank_and_world_size
from ...augment import Augmentation
from ...backbones import Recipe
from ...losses import Criterion
from ..config import TrainingConfig
from ..context import FitContext
from .callbacks import TrainingProgressBar, create_callbacks
from .checkpoints import CheckpointStore
from .data_loader import SampleDataset, TrainingDataLoader, ValidationDataLoader
from .trainer import Trainer
from .user_callbacks import prepare_callbacks


class TrainingResult(NamedTuple):
    """A trained head, one row for each epoch, and the prior that was learned."""

    head: Head
    history: list[dict[str, Any]]
    prior: np.ndarray | None


@dataclass
class Stage:
    """A data loader and the matching criterion, ready to train a network."""

    config: TrainingConfig
    context: FitContext
    recipe: Recipe
    loader: BatchLoader
    targets: Targets
    augmentation: Augmentation = field(default_factory=lambda: Augmentation(None))

    def __post_init__(self) -> None:
        self.data_loader = TrainingDataLoader(
            self.config, self.context, self.loader, self.targets, self.augmentation, self.recipe
        )
        # A second criterion, so that computing another epoch's prior does not affect training.
        self._prior_criterion = self._create_criterion()

    def _create_criterion(self) -> Criterion:
        return self.config.task.create_criterion(
            self.config.loss,
            self.targets,
            delivered=self.data_loader.compute_class_counts(0),
            n_epochs=self.recipe.max_epochs,
            device=self.context.device,
            smoothing=self.recipe.logits.smoothing,
        )

    def get_learned_prior(self, epoch: int) -> np.ndarray | None:
        """Return the class prior that the logits assume after `epoch`."""
        class_counts = self.data_loader.compute_class_counts(epoch)
        return self._prior_criterion.set_epoch(epoch, delivered=class_counts).learned_prior()

    def train(
        self, network: Network, precision: str, validation: ValidationDataLoader | None = None
    ) -> TrainingResult:
        """Train `network` in place."""
        config, context, recipe, targets = self.config, self.context, self.recipe, self.targets
        check_ranks_match(
            lambda: compute_fingerprint((targets.y, recipe, self.loader.source.get_digests()))
        )

        def get_key_inputs() -> Any:
            splits: list[Any] = [self] if validation is None else [self, validation]
            images = [(b"".join(s.loader.source.get_digests()), s.loader.format) for s in splits]
            all_targets = [split.targets for split in splits]
            labels = [(t.classes.tolist(), t.y, t.unknown, t.weights) for t in all_targets]
            groups = [(s.targets.group_weights, s.targets.grouping.group_ids) for s in splits]
            return images, labels, groups, network, recipe, self.augmentation.steps, precision

        user_callbacks = prepare_callbacks(config.callbacks, validation is not None)
        callbacks = create_callbacks(config, recipe, user_callbacks)
        progress_bar = TrainingProgressBar(get_rank_and_world_size()[0] == 0 and context.verbose)
        trainer = Trainer(
            network,
            recipe=recipe,
            precision=precision,
            seed=context.seed,
            criterion=self._create_criterion(),
            callbacks=[_EpochSetup(self), *callbacks, progress_bar],
            # safetensors, which skorch passes it to, accepts no torch.device.
            device=str(context.device),
        )
        train, valid = SampleDataset(self.loader, targets, context.device, self.data_loader), None
        if validation is not None:
            valid = SampleDataset(validation.loader, validation.targets, context.device)
        checkpoints = CheckpointStore(config, context, user_callbacks, get_key_inputs)
        with closing(progress_bar):
            trainer.run_stage(config, train, valid, checkpoints)
        history = trainer.history.to_list()
        last_epoch = history[-1].get("restored_epoch", len(history)) - 1
        return TrainingResult(network.head, history, self.get_learned_prior(last_epoch))


class _EpochSetup(Callback):
    """Sets the epoch of the data loader and the loss, and shifts the head's bias with the prior."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def on_epoch_begin(self, net: Trainer, **_: Any) -> None:
        stage, epoch = self._stage, len(net.history) - 1
        stage.data_loader.epoch = epoch
        net.step.begin_epoch(epoch, stage.data_loader.compute_class_counts(epoch))
        previous = stage.get_learned_prior(epoch - 1) if epoch else None
        prior = stage.get_learned_prior(epoch)
        if prior is not None:
            net.module_.head.follow_prior(prior if previous is None else prior / previous)
