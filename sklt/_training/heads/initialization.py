"""New heads, and the network with which a head trains alone."""

import numpy as np
import torch
from torch import nn

from ..._model import Encoder, Head, Network
from ..._targets import Tags, Targets
from ..._utils.seeds import fork_random_state_exclusively
from ...backbones import Backbone
from ..config import TrainingConfig
from ..context import FitContext
from .lda import initialize_lda_head
from .part_weights import fit_feature_scales
from .ridge import initialize_ridge_head


class _IdentityEncoder(Encoder):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images


def create_head_network(head: Head) -> Network:
    """Return a network that takes features, so that the loop trains only `head`."""
    return Network(
        _IdentityEncoder(nn.Identity(), torch.zeros(1), torch.ones(1), len(head.centre)), head
    )


@torch.no_grad()
def create_head(
    config: TrainingConfig,
    context: FitContext,
    backbone: Backbone,
    encoder: Encoder,
    targets: Targets,
    features: np.ndarray | None = None,
) -> Head:
    """Return the head that the loss needs: random, or initialised from `features`."""
    n_features, n_classes = encoder.n_features, len(targets.classes)
    spec = config.task.get_head_spec(config.loss, n_classes)
    head = config.task.head_class(
        n_features,
        n_classes,
        backbone.head_gain,
        float(spec.scale),
        cosine=spec.cosine,
        sigmoid=spec.sigmoid,
    )
    if features is None:
        with fork_random_state_exclusively(context.seed + 1):
            layer = nn.Linear(n_features, n_classes)
        head.delta.copy_(layer.weight)
        encoder.adjust_new_head(head.delta)
        if spec.bias is not None:
            head.bias.fill_(spec.bias)
        return head
    inputs = torch.from_numpy(features)
    head.feature_scales.copy_(fit_feature_scales(inputs, targets, encoder))
    if isinstance(targets, Tags):
        initialize_ridge_head(head, inputs, targets)
    else:
        initialize_lda_head(head, inputs, targets)
    return head
