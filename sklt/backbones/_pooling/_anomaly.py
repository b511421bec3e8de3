"""Pooling that emphasises the patches that are unusual in the training set, such as defects.

A mean over hundreds of patches dilutes a defect that covers one of them, and random patch
dropout usually discards it.
"""

import copy
from collections import deque
from typing import Any

import torch
from torch import nn

from ..._utils.device import disable_autocast
from ._plain import Pooling, select_layers

# The mean variance, times this, is added to every direction of the patches' covariance.
_SHRINKAGE = 0.1
# A patch's weight is its squared Mahalanobis distance to this power.
_SCORE_EXPONENT = 8
# The fraction of the kept patches that patch dropout selects by score, and not at random.
_TOP_FRACTION = 0.25
# The weight of an anomaly part in the head, relative to a class token or a mean patch.
_ANOMALY_PART_WEIGHT = 2.0
_FIT_BATCH_SIZE = 8
# A fit builds its encoder more than once, and a search returns to each fold for every candidate.
_recent_statistics: deque[tuple[str, dict[str, torch.Tensor]]] = deque(maxlen=10)


class Whitening(nn.Module):
    """An affine map that gives tokens zero mean and about unit covariance."""

    mean: torch.Tensor
    matrix: torch.Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("matrix", torch.zeros(n_features, n_features))

    def fit(self, tokens: torch.Tensor) -> None:
        variances, axes = torch.linalg.eigh(tokens.T.cov(correction=0).double())
        # The last term exceeds rounding, where the tokens are all equal.
        variances = variances + _SHRINKAGE * variances.mean() + 1e-8
        self.mean.copy_(tokens.mean(0))
        # The symmetric root does not depend on the signs of the eigenvectors.
        self.matrix.copy_(axes * variances.rsqrt() @ axes.T)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # It amplifies the directions of least variance, which bfloat16 would round away.
        with disable_autocast(tokens.device):
            return (tokens - self.mean) @ self.matrix


class _ScoredPatchDropout(nn.Module):
    """Keeps the patches with the highest scores, and a random subset of the others."""

    probability = 0.0

    def forward(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the indices of the kept patches, and their weights in the mean patch."""
        n_patches = logits.shape[1]
        n_kept = max(1, int(n_patches * (1 - self.probability)))
        n_top = int(_TOP_FRACTION * n_kept)
        priorities = torch.rand_like(logits).scatter(1, logits.topk(n_top, 1).indices, 2.0)
        priorities, indices = priorities.topk(n_kept, 1)
        # A random patch also represents the dropped ones, so that the mean is unbiased.
        counts = torch.where(priorities > 1, 1.0, (n_patches - n_top) / (n_kept - n_top))
        return indices, counts * (n_kept / n_patches)


class AnomalyPooling(Pooling):
    """The parts of multi-layer pooling, then a whitened, anomaly-weighted patch at each depth.

    A patch's anomaly score is its Mahalanobis distance from the training set's patches at the
    first depth. The layers up to there never train, so the scores stay valid in fine-tuning.

    Attributes
    ----------
    dropout : _ScoredPatchDropout
        Applies after the first depth, in training mode only.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer, self.dropout = transformer, _ScoredPatchDropout().eval()
        self._layers = select_layers(transformer)
        self.whitening = nn.ModuleList(Whitening(transformer.embed_dim) for _ in self._layers)

    @property
    def part_weights(self) -> tuple[float, ...]:
        return (1.0, 1.0) * len(self._layers) + (_ANOMALY_PART_WEIGHT,) * len(self._layers)

    def get_tunable_layers(self) -> nn.Module:
        return self.transformer.blocks[self._layers[0] + 1 :]

    @torch.no_grad()
    def fit(self, images: torch.Tensor, key: str) -> None:
        """Estimate the patch distribution at each depth, from normalised images.

        `key` is a hash of the weights and the images.
        """
        if (statistics := dict(_recent_statistics.copy()).get(key)) is not None:
            self.whitening.load_state_dict(statistics)
            return
        options = {"norm": True, "output_fmt": "NLC", "intermediates_only": True}
        batches = [
            self.transformer.forward_intermediates(batch, self._layers, **options)
            for batch in images.split(_FIT_BATCH_SIZE)
        ]
        whitening: Any
        for whitening, patches in zip(self.whitening, zip(*batches)):
            whitening.fit(torch.cat(patches).flatten(0, 1))
        _recent_statistics.append((key, copy.deepcopy(self.whitening.state_dict())))

    def compute_parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        model, first_layer = self.transformer, self._layers[0]
        ((patches, prefix),) = model.forward_intermediates(
            images,
            [first_layer],
            return_prefix_tokens=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        n_prefix, tokens = prefix.shape[1], torch.cat([prefix, patches], 1)
        outputs = model.norm(tokens).float()
        distances = self.whitening[0](outputs[:, n_prefix:]).square().sum(2, keepdim=True)
        logits = _SCORE_EXPONENT * (distances + 1e-6).log()
        mean_weights = torch.ones_like(logits)
        pooled = [_pool_tokens(outputs, n_prefix, mean_weights, logits)]
        if self.dropout.training:
            indices, mean_weights = self.dropout(logits)
            logits = logits.take_along_dim(indices, 1)
            tokens = torch.cat([prefix, patches.take_along_dim(indices, 1)], 1)
        for layer in range(first_layer + 1, self._layers[-1] + 1):
            tokens = model.blocks[layer](tokens)
            if layer in self._layers:
                outputs = model.norm(tokens).float()
                pooled.append(_pool_tokens(outputs, n_prefix, mean_weights, logits))
        anomalies = [whiten(parts[2]) for whiten, parts in zip(self.whitening, pooled)]
        return [part for parts in reversed(pooled) for part in parts[:2]] + anomalies[::-1]


def supports_anomaly_pooling(model: nn.Module) -> bool:
    """Return whether the model has a class token, and blocks that take any subset of patches."""
    from timm.models import VisionTransformer

    return isinstance(model, VisionTransformer) and model.global_pool == "token"


def _pool_tokens(
    tokens: torch.Tensor, n_prefix: int, mean_weights: torch.Tensor, logits: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Return the class token, the mean patch and the anomaly-weighted patch."""
    patches = tokens[:, n_prefix:]
    return tokens[:, 0], (mean_weights * patches).mean(1), (logits.softmax(1) * patches).sum(1)
