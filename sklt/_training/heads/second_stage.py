"""What a second stage is given: the head, the features, and a way to train."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..._images import FeatureLoader
from ..._model import Head
from ..._targets import Targets
from ...losses import as_loss
from ...samplers import as_sampler
from ..config import TrainingConfig
from ..context import FitContext
from ..encoding import FeatureExtractor
from ..loop.stage import Stage
from ..plan import TrainingPlan
from .initialization import create_head, create_head_network


class HeadStage:
    """The estimator's side of `rebalance.SecondStage`."""

    def __init__(
        self,
        config: TrainingConfig,
        context: FitContext,
        plan: TrainingPlan,
        extractor: FeatureExtractor,
        targets: Targets,
        head: Head,
        prior: np.ndarray | None,
    ) -> None:
        sampler = as_sampler("balanced")
        self._config = replace(config, sampler=sampler, early_stopping=0, callbacks=[])
        self._context = replace(context, checkpoint=None, cache=None)
        self._plan, self._extractor, self._targets = plan, extractor, targets
        self.head, self.prior = head, prior
        self.y = torch.from_numpy(targets.y)
        self.weights = torch.from_numpy(targets.fit_weights).float()

    @cached_property
    def features(self) -> torch.Tensor:
        return torch.from_numpy(self._extractor.compute_features())

    def new_head(self, loss: Any) -> None:
        config, backbone = replace(self._config, loss=as_loss(loss)), self._plan.backbone
        features = self.features.numpy() if backbone.pretrained else None
        self.head = create_head(
            config, self._context, backbone, self._extractor.encoder, self._targets, features
        )
        self.prior = None

    def train(self, loss: Any, epochs: int, lr_factor: float = 1.0) -> None:
        config, head = replace(self._config, loss=as_loss(loss)), self.head
        spec = config.loss.head(len(head.bias))
        if self.prior is not None:
            head.follow_prior(1 / self.prior)
        head.convert(spec.cosine, float(spec.scale), spec.sigmoid)
        recipe = self._plan.recipe.for_head(self._targets.n_images, epochs, lr_factor)
        loader = FeatureLoader(self.features.numpy())
        stage = Stage(config, self._context, recipe, loader, self._targets)
        self.prior = stage.train(create_head_network(head), "float32").prior
        head.cpu()
