"""The network: an encoder from images to features, and a head."""

from typing import Self

import torch
from torch import nn

from ._head import Head


class Encoder(nn.Module):
    """Images in 0–1 to features: normalisation, then a backbone's body.

    A subclass may train differently from how it predicts. It can see each image in one
    of several views, and divide its features among experts that each have their own loss.

    Parameters
    ----------
    body : nn.Module
        From normalised images to features.
    mean, std : Tensor
        One value for each channel.
    n_features : int
        The size of the body's output.
    channels_last : bool, default=True
        Run the body in the channels-last memory format.

    Attributes
    ----------
    most_views : int
        A class attribute: the views that it can use. Above 1, `forward` and `training_features`
        must give `n_views` times the body's features.
    n_views : int
        In training, each image goes through this many views in turn, one an epoch.
    n_operations : int
        In training, each image may have been changed by one of this many operations.
    flip_weight : float
        A factor on the features that tell the views apart.
    part_sizes : tuple of int
        The widths of the features' parts, such as several layers' outputs, which the head
        scales separately. The network's own output comes first.
    part_weights : tuple of float or None
        A factor on each part in the head. None is 1 for all.
    fixed_statistics : bool
        Keep BatchNorm and dropout in evaluation mode during training.
    built_in : bool
        It holds none of the user's code, so its step may be replayed as a CUDA graph.
    identity : str or None
        A hash of weights that will not change, which saves hashing them again.

    Examples
    --------
    >>> encoder = Encoder(nn.AdaptiveAvgPool2d(1), torch.zeros(3), torch.ones(3), 3)
    >>> encoder(torch.rand(5, 3, 8, 8)).shape
    torch.Size([5, 3])
    """

    mean: torch.Tensor
    std: torch.Tensor
    most_views = 1

    def __init__(
        self,
        body: nn.Module,
        mean: torch.Tensor,
        std: torch.Tensor,
        n_features: int,
        channels_last: bool = True,
    ) -> None:
        super().__init__()
        self.body, self.body_features, self.channels_last = body, n_features, channels_last
        for weight in body.parameters():
            if channels_last and weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        self.register_buffer("mean", mean.view(1, -1, 1, 1))
        self.register_buffer("std", std.view(1, -1, 1, 1))
        self.n_views, self.n_operations, self.flip_weight = 1, 0, 1.0
        self.part_sizes: tuple[int, ...] = (n_features,)
        self.part_weights: tuple[float, ...] | None = None
        self.fixed_statistics = False
        self.built_in = True
        self.identity: str | None = None

    @property
    def n_features(self) -> int:
        return self.body_features * self.n_views

    def set_views(self, n_views: int, n_operations: int, flip_weight: float) -> None:
        """Say how images are shown in training, before any weights are trained or loaded."""
        if n_views > self.most_views:
            raise ValueError(
                f"The recipe has AutoAugment(n_views={n_views}), but this backbone's "
                f"{type(self).__name__} takes at most {self.most_views}."
            )
        self.n_views, self.n_operations, self.flip_weight = n_views, n_operations, flip_weight
        if n_views > 1:
            self.part_sizes = (self.n_features,)

    def train(self, mode: bool = True) -> Self:
        # Freezing weights does not stop BatchNorm's statistics or dropout.
        return super().train(mode and not self.fixed_statistics)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        normalised = ((images - self.mean) / self.std).contiguous(memory_format=layout)
        return self.body(normalised).flatten(1).float()

    def training_features(
        self, images: torch.Tensor, views: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the features for the head, and those for a loss that compares images.

        `views` has a row for each image: its view number, then a 0 or 1 for each operation.
        It is None if there is only one view.
        """
        features = self(images)
        return features, features

    def split(self, values: torch.Tensor) -> torch.Tensor:
        """Divide N×D features, or K×D head weights, among P experts: P×N×(D/P)."""
        return values[None]

    def adjust_new_head(self, weights: torch.Tensor) -> None:
        """Adjust a new head's random K×D weights, in place."""

    def weight_blocks(self) -> dict[torch.Tensor, int]:
        """Return the weights that stack several independent matrices, and how many."""
        return {}


class Network(nn.Module):
    """Images in 0–1 to the logits of the prior that was learned."""

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head.scores(self.head(self.encoder(images)))
