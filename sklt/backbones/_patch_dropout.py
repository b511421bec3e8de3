"""Patch dropout (Liu et al., 2023): fine-tuning on a random subset of each image's patches."""

from typing import Any

import torch
from torch import nn

from .._model import Encoder
from ._pooling import AnomalyPooling, is_plain_transformer


class PatchDropoutEncoder(Encoder):
    """A pretrained encoder that stays in evaluation mode, apart from its patch dropout."""

    def __init__(self, *args: Any, probability: float) -> None:
        from timm.layers import PatchDropout, PatchDropoutWithIndices
        from timm.models import Eva

        super().__init__(*args)
        if isinstance(self.body, AnomalyPooling):
            self.dropout: nn.Module = self.body.dropout
            self.body.dropout.probability = probability
            return
        model: Any = next(filter(is_plain_transformer, self.modules()))
        # EVA selects its rotary embeddings by the indices of the kept patches.
        layer_class = PatchDropoutWithIndices if isinstance(model, Eva) else PatchDropout
        self.dropout = model.patch_drop = layer_class(probability, model.num_prefix_tokens).eval()

    def training_features(
        self, images: torch.Tensor, views: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.dropout.train()
        try:
            return super().training_features(images, views)
        finally:
            self.dropout.eval()
