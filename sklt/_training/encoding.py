"""A new encoder, bound to the images that it turns into features."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from .._images import ImageLoader, ImageSource
from .._model import Embedder
from .._utils.device import resolve_precision
from .._utils.seeds import fork_random_state_exclusively
from ..augment._operations import N_OPERATIONS
from .context import FitContext, RandomStream
from .dataset import TrainingData
from .plan import TrainingPlan


class FeatureExtractor:
    """The plan's encoder with its initial weights, and the loader of the training images."""

    def __init__(self, context: FitContext, plan: TrainingPlan, data: TrainingData) -> None:
        self._context, self._plan, backbone = context, plan, plan.backbone
        source, cache = data.source, context.cache
        # Frozen features are cached instead of pixels, unless each fit must measure their range.
        stores_pixels = cache and cache.directory and not (plan.is_linear_probe and source.white)
        self._pixel_cache = cache if stores_pixels else None
        key = (plan.size, plan.resize, plan.format, self._pixel_cache is None)
        if key not in data.loaders:
            data.loaders[key] = self._create_training_loader(source)
        self.loader = data.loaders[key]
        rng, auto = context.create_rng(RandomStream.STATISTICS_ROWS), plan.recipe.augment
        with fork_random_state_exclusively(context.seed):
            self.encoder = backbone.build(self.loader.shape, lambda: self.loader.sample_images(rng))
        n_operations = N_OPERATIONS if auto.operations else 0
        self.encoder.set_views(auto.n_views, n_operations, auto.flip_weight)
        self.encoder.built_in = backbone.supports_cuda_graphs
        self.encoder.to(context.device)
        self.precision = resolve_precision(
            context.precision, context.device, backbone.low_precision
        )
        self.embedder = Embedder(
            self.encoder,
            context.device,
            self.precision,
            context.cache,
            context.verbose,
            is_distributed=True,
        )

    def _create_training_loader(self, source: ImageSource) -> ImageLoader:
        plan, cache, verbose = self._plan, self._pixel_cache, self._context.verbose
        if plan.format is None:
            return ImageLoader.from_training_source(
                source, plan.size, cache, verbose, plan.resize, plan.pixel_range
            )
        # An earlier pipeline step may give each fold another number of features.
        return ImageLoader(source, replace(plan.format, shape=source.shape), cache, verbose)

    def create_loader(self, source: ImageSource) -> ImageLoader:
        """Return a loader of other images, in the format of the training images."""
        loader = ImageLoader(source, self.loader.format, self._pixel_cache, self._context.verbose)
        return loader if self._plan.is_linear_probe else loader.preload_images()

    def compute_features(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the current features of the training images, or of sorted `rows`."""
        if self._plan.is_linear_probe and (rows is None or "_all_features" in vars(self)):
            return self._all_features if rows is None else self._all_features[rows]
        return self.embedder(self.loader, rows)

    @cached_property
    def _all_features(self) -> np.ndarray:
        return self.embedder(self.loader)
