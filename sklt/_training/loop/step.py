"""One training step, as a function of tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from skorch.utils import TeeGenerator
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..._model import Network
from ..._utils.device import autocast
from ..._utils.distributed import wrap_data_parallel
from .data_loader import Batch


class TrainingStep:
    """A `Trainer`'s forward pass, loss, backward pass and update, with no synchronisation."""

    def __init__(self, net: Any) -> None:
        self._net, self.criterion, self.optimizers = net, net.criterion_, net.optimizers
        self._forward = wrap_data_parallel(_TrainingForward(net.module_, net.precision))

    def begin_epoch(self, epoch: int, class_counts: np.ndarray) -> None:
        self.criterion.set_epoch(epoch, delivered=class_counts)

    def __call__(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Update the weights, and return the batch's loss and logits."""
        net, results = self._net, []

        def closure() -> torch.Tensor:
            results.append(self._compute_gradients(batch))
            if radius := net.recipe.sam_radius:
                encoder = net.module_.encoder
                with _perturb_weights(encoder, radius), _freeze_batch_norm_statistics(encoder):
                    self._compute_gradients(batch)
            parameters = TeeGenerator(net.get_all_learnable_params())
            net.notify("on_grad_computed", named_parameters=parameters, batch=batch, training=True)
            return results[-1][0]

        main_optimizer, *other_optimizers = self.optimizers
        # An optimizer such as L-BFGS calls it several times.
        main_optimizer.step(closure)
        for optimizer in other_optimizers:
            optimizer.step()
        return results[-1]

    def release_memory(self) -> None:
        """Free the gradients."""
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _compute_gradients(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        self.release_memory()
        logits, features = self._forward(batch.images, batch.views)
        # The experts' outputs are stacked as rows, so that the loss runs once for all of them.
        expert_count, rows = len(logits), logits.flatten(0, 1)
        features = features.repeat(expert_count, 1)
        targets = [target.repeat_rows(expert_count) for target in batch.targets]
        terms = [
            self.criterion(rows, y, features=features, sample_weight=weight, share=fraction)
            for y, weight, fraction in targets
        ]
        loss = torch.stack(terms).sum()
        loss.backward()
        return loss.detach(), logits.detach().mean(0)


@contextmanager
def _perturb_weights(module: nn.Module, radius: float) -> Iterator[None]:
    """Temporarily move each weight matrix along its gradient by `radius` times its norm.

    This is the ascent step of sharpness-aware minimisation (SAM).
    """
    perturbations = [
        (w.detach(), w.grad * (radius * w.detach().norm() / w.grad.norm().clamp_min(1e-12)))
        for w in module.parameters()
        if w.ndim > 1 and w.grad is not None
    ]
    for weight, perturbation in perturbations:
        weight.add_(perturbation)
    yield
    for weight, perturbation in perturbations:
        weight.sub_(perturbation)


@contextmanager
def _freeze_batch_norm_statistics(module: nn.Module) -> Iterator[None]:
    """Temporarily stop updating BatchNorm's running statistics."""
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        # A fit continues after a failed capture.
        for norm, momentum in zip(norms, momenta):
            norm.momentum = momentum


class _TrainingForward(nn.Module):
    """Maps images to the logits of each expert, and to the features for the loss."""

    def __init__(self, network: Network, precision: str) -> None:
        super().__init__()
        self.network, self.precision = network, precision

    def forward(
        self, images: torch.Tensor, views: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        encoder = self.network.encoder
        # The head stays in float32.
        with autocast(images.device, self.precision):
            features, loss_features = encoder.training_features(images, views)
        return self.network.head(features, encoder.split), loss_features
