"""Data loaders that yield batches on the device, and the dataset that callbacks get."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from skorch.dataset import Dataset
from torch.utils.data import IterableDataset

from ..._images import BatchLoader
from ..._targets import Targets, compute_training_progress
from ..._utils.device import to_device
from ..._utils.distributed import get_rank_and_world_size
from ...augment import Augmentation
from ...augment._operations import apply_operations, draw_strengths
from ...backbones import Recipe
from ...samplers import TrainingSet, as_sampler
from ..config import TrainingConfig
from ..context import FitContext, RandomStream
from .sample_index import SampleIndex

# Each copy has a fixed cost, but a whole epoch of multi-label targets can take gigabytes.
_BATCHES_PER_COPY = 64


class Target(NamedTuple):
    """One label for each image of a batch and, if they are mixed, that label's fraction."""

    y: torch.Tensor
    weight: torch.Tensor | None = None
    #: One value for each image, or a single value for the whole batch.
    fraction: torch.Tensor | None = None

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Target":
        return Target._make(None if tensor is None else function(tensor) for tensor in self)

    def select_rows(self, rows: Any, fraction: torch.Tensor | None) -> "Target":
        return self.map_tensors(lambda tensor: tensor[rows])._replace(fraction=fraction)

    def repeat_rows(self, repeats: int) -> "Target":
        """Return the target of the same images, stacked `repeats` times."""
        if repeats == 1:
            return self
        repeated = self.map_tensors(lambda rows: torch.cat([rows] * repeats))
        is_shared = self.fraction is not None and len(self.fraction) == 1
        return repeated._replace(fraction=self.fraction) if is_shared else repeated


class Batch(tuple[torch.Tensor, torch.Tensor]):
    """`(images, y)`, as skorch's callbacks expect, with the other tensors as attributes."""

    images: torch.Tensor
    targets: list[Target]
    #: A row for each image: its view (flipped or not), then a 0 or 1 for each random operation.
    views: torch.Tensor | None

    def __new__(cls, images: torch.Tensor, targets: Any, views: Any = None) -> Self:
        batch = super().__new__(cls, (images, targets[0].y))
        batch.images, batch.targets, batch.views = images, targets, views
        return batch

    def get_tensors(self) -> list[torch.Tensor]:
        fields = [self.images, self.views, *chain(*self.targets)]
        return [tensor for tensor in fields if tensor is not None]

    def clone(self) -> "Batch":
        targets = [target.map_tensors(torch.clone) for target in self.targets]
        views = None if self.views is None else self.views.clone()
        return Batch(self.images.clone(), targets, views)


class ValidationDataLoader(IterableDataset[Batch]):
    """Yields every image once, in order and without augmentation."""

    def __init__(self, loader: BatchLoader, targets: Targets) -> None:
        self.loader, self.targets = loader, targets

    def __len__(self) -> int:
        return len(self.targets)

    def __iter__(self) -> Iterator[Batch]:
        batch_rows = self.loader.split_prediction_batches(np.arange(len(self)))
        for rows, images in zip(batch_rows, self.loader.iter_batches(batch_rows)):
            yield Batch(images, [Target(to_device(self.targets.get_batch(rows), images.device))])


class TrainingDataLoader(IterableDataset[Batch]):
    """Yields the batches of `self.epoch`, which depend only on the seed."""

    def __init__(
        self,
        config: TrainingConfig,
        context: FitContext,
        loader: BatchLoader,
        targets: Targets,
        augmentation: Augmentation,
        recipe: Recipe,
    ) -> None:
        sampler, batch_size = as_sampler(config.sampler), recipe.batch_size
        self._context, self._augmentation, self._recipe = context, augmentation, recipe
        self.epoch, self._sampled_epoch_count = 0, 0
        self._sample_count = targets.group_weights.sum()

        def read_rows() -> np.ndarray:
            if not loader.fits_in_memory:
                raise ValueError(
                    f"sampler={config.sampler!r} requires all images in memory, but they exceed "
                    "half of scikit-learn's working_memory. Increase working_memory, or use "
                    "backbone='pretrained' or sampler='balanced'."
                )
            return loader.skip_upsampling().read_flat_rows()

        rng = context.create_rng(RandomStream.SAMPLER)
        if sampler.random_state is not None:
            rng = sampler.own_rng()
        self._index = SampleIndex(targets, sampler.depends_on_rows)
        samples = TrainingSet(self._index.targets.original_labels, batch_size, rng, read_rows)
        plan = config.task.plan_sampling(sampler, samples)
        self._plan = plan = self._index.extend_plan(plan, batch_size)
        if plan.X is not None and plan.y is not None:
            loader = loader.create_from_flat_rows(plan.X)
            targets = _create_resampled_targets(targets, plan.y)
            self._index = SampleIndex(targets, True)
        self._loader, self.targets = loader.to(context.device), targets
        self._weights = None if targets.weights is None else targets.relative_weights
        self._view_count = recipe.augment.n_views
        self._operation_probability = recipe.augment.operations if self._view_count > 1 else 0
        view_rng = context.create_rng(RandomStream.VIEWS)
        self._first_views = view_rng.integers(self._view_count, size=len(targets))

        # Equal batches: a small last one would give a noisy gradient at the full learning rate.
        size = plan.epoch_size
        self._batch_count = max(1, min(math.ceil(size / batch_size), size // min(2, batch_size)))
        self._mean_fractions = [m.mean_share(*loader.shape[1:]) for m in augmentation.mixers]

    def __len__(self) -> int:
        return self._batch_count

    def _compute_progress(self, epoch: int) -> float:
        return compute_training_progress(epoch, self._recipe.max_epochs)

    def compute_class_counts(self, epoch: int) -> np.ndarray:
        """Return each class's expected count in an epoch, after sampling, mixing and weights."""
        samples, augmentation = self._index.targets, self._augmentation
        probabilities = self._plan.row_probabilities(self._compute_progress(epoch))
        sampled = samples.sum_by_class(probabilities)
        mixed = sampled.copy()
        mixer_rates = augmentation.chances(epoch, self._recipe.max_epochs)
        for mixer, rate, fraction in zip(augmentation.mixers, mixer_rates, self._mean_fractions):
            partner_weights = mixer.partner_mass(sampled)
            if partner_weights is not None:
                partners = samples.compute_expected_targets(partner_weights, probabilities > 0)
                mixed += rate * fraction * (partners - sampled)
        if samples.weights is not None:
            weighted = samples.sum_by_class(probabilities * samples.relative_weights)
            mixed *= weighted / np.maximum(sampled, 1e-300)
        known = samples.compute_known_fractions(probabilities * samples.relative_weights)
        return self._sample_count * mixed / known

    def __iter__(self) -> Iterator[Batch]:
        # Samplers carry queues from epoch to epoch, so a resumed fit replays them.
        while self._sampled_epoch_count <= self.epoch:
            samples = self._plan.draw(self._compute_progress(self._sampled_epoch_count))
            self._sampled_epoch_count += 1
        rank, world_size = get_rank_and_world_size()
        frame_rng = self._context.create_rng(RandomStream.FRAMES, self.epoch)
        order = self._index.draw_rows(samples, frame_rng)
        batch_rows = np.array_split(order, self._batch_count)
        if world_size > 1:
            # Every rank needs two rows for BatchNorm, so tiny batches repeat theirs.
            padded = (np.resize(rows, max(len(rows), 2 * world_size)) for rows in batch_rows)
            batch_rows = [rows[rank::world_size] for rows in padded]
        rng = self._context.create_rng(RandomStream.EPOCH, self.epoch, rank)
        batches = self._iter_augmented_batches(batch_rows, rng)
        if not self._operation_probability:
            yield from (batch for batch, _ in batches)
            return
        # The operations are many small kernels, which take a GPU no longer for several batches.
        max_rows = len(self._loader.split_prediction_batches(order)[0])
        while chunk := list(islice(batches, max(1, max_rows // len(batch_rows[0])))):
            yield from _apply_operations(*zip(*chunk))

    def _iter_augmented_batches(
        self, batch_rows: list[np.ndarray], rng: np.random.Generator
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch, and the strengths of the random operations still to be applied."""
        mixers, loaded_rows = self._draw_partners(batch_rows, rng)
        device, epoch = self._context.device, self.epoch
        labels = _iter_on_device(self.targets.get_batch, loaded_rows, device)
        weights: Iterator[Any] = repeat(None)
        if self._weights is not None:
            weights = _iter_on_device(self._weights.take, loaded_rows, device)
        views: Iterator[Any] = repeat(None)
        if self._view_count > 1:
            flips = ((self._first_views[:, None] + epoch) % self._view_count).astype(np.float32)
            views = _iter_on_device(lambda rows: flips[rows], batch_rows, device)
        for rows, mixer, images in zip(batch_rows, mixers, self._loader.iter_batches(loaded_rows)):
            size, loaded = len(rows), Target(next(labels), next(weights))
            images, partners, fractions = self._augmentation(images, size, mixer, rng)
            own_fractions = None if fractions is None else 1 - fractions
            targets = [loaded.select_rows(slice(size), own_fractions)]
            if fractions is not None:
                targets.append(loaded.select_rows(partners, fractions))
            strengths = np.zeros((size, 0))
            if self._operation_probability:
                strengths = draw_strengths(self._operation_probability, size, rng)
            yield Batch(images, targets, next(views)), strengths

    def _draw_partners(
        self, batch_rows: list[np.ndarray], rng: np.random.Generator
    ) -> tuple[list[Any], list[np.ndarray]]:
        """Return each batch's mixing augmentation, and its rows followed by their partners."""
        if not self._augmentation.mixers:
            return [None] * len(batch_rows), batch_rows
        probabilities = self._plan.row_probabilities(self._compute_progress(self.epoch))
        class_weights = self._index.targets.sum_by_class(probabilities)
        # A row that the sampler has dropped must not come back as a partner.
        usable = np.flatnonzero(probabilities)
        members = self._index.targets.matrix[usable].tocsc()
        by_class, starts, sizes = usable[members.indices], members.indptr, np.diff(members.indptr)
        mixers, loaded_rows = [], []
        for rows in batch_rows:
            mixer, classes = self._augmentation.draw_mixing(
                self.epoch, self._recipe.max_epochs, class_weights, len(rows), rng
            )
            partners = by_class[starts[classes] + rng.integers(sizes[classes])]
            mixers.append(mixer)
            loaded_rows.append(np.concatenate([rows, self._index.draw_rows(partners, rng)]))
        return mixers, loaded_rows


class SampleDataset(Dataset):
    """The `dataset_train` or `dataset_valid` of callbacks: single images, without augmentation.

    The training loop iterates over `data_loader` instead, and validation over `X`.
    """

    def __init__(
        self, loader: BatchLoader, targets: Targets, device: torch.device, data_loader: Any = None
    ) -> None:
        self._loader, self._device = loader, device
        self.targets, self.data_loader = targets, data_loader

    @cached_property
    def X(self) -> ValidationDataLoader:
        return ValidationDataLoader(self._loader.to(self._device), self.targets)

    @cached_property
    def y(self) -> np.ndarray:
        return self.targets.get_batch(np.arange(len(self)))

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, np.ndarray]:
        target = self.y[index]
        (images,) = self.X.loader.iter_batches([np.array([index])])
        return images[0], target


def _iter_on_device(
    get_values: Callable[[np.ndarray], np.ndarray],
    batch_rows: list[np.ndarray],
    device: torch.device,
) -> Iterator[torch.Tensor]:
    """Yield the values of each batch's rows, with one host-to-device copy for many batches."""
    for start in range(0, len(batch_rows), _BATCHES_PER_COPY):
        chunk = batch_rows[start : start + _BATCHES_PER_COPY]
        values = to_device(get_values(np.concatenate(chunk)), device)
        yield from values.split([len(rows) for rows in chunk])


def _apply_operations(batches: Sequence[Any], strengths: Sequence[np.ndarray]) -> Iterator[Batch]:
    """Apply the random operations, and append to `views` which one each image got."""
    sizes, stacked = [len(each) for each in strengths], np.vstack(strengths)
    images = apply_operations(torch.cat([batch.images for batch in batches]), stacked)
    is_applied = to_device((stacked != 0).astype(np.float32), images.device)
    views = torch.hstack([torch.cat([batch.views for batch in batches]), is_applied])
    return map(Batch, images.split(sizes), (batch.targets for batch in batches), views.split(sizes))


def _create_resampled_targets(original: Targets, y: np.ndarray) -> Targets:
    """Return the targets of a sampler's output. Each row gets the mean weight of its class."""
    targets = original.from_known_classes(original.classes, y, len(y), "The sampler's output")
    if original.weights is None:
        return targets
    class_weights = original.sum_by_class(original.weights) / original.counts
    return replace(targets, weights=class_weights[targets.y])
