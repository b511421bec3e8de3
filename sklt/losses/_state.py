"""The head specification that a loss returns, and the training state that it receives."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .._targets import compute_tag_odds, compute_training_progress
from .._utils.device import to_device


@dataclass(frozen=True)
class HeadSpec:
    """The specification of the classification head that a loss requires.

    Parameters
    ----------
    cosine : bool, default=False
        Output the cosines between features and class weights, with no bias.
    scale : float, default=1.0
        The factor on the outputs in prediction. On pretrained features, a cosine
        head estimates its scale from them.
    bias : float or None, default=None
        The initial bias of a randomly initialised head. It then has no weight decay.
    sigmoid : bool, default=False
        The outputs are one-vs-rest log-odds, not softmax logits.

    Examples
    --------
    >>> from sklt.losses import LDAM, HeadSpec
    >>> LDAM(scale=16.0).head(n_classes=10) == HeadSpec(cosine=True, scale=16.0)
    True
    """

    cosine: bool = False
    scale: float = 1.0
    bias: float | None = None
    sigmoid: bool = False


@dataclass
class TrainingState:
    """The training state that a loss receives, as its attribute `state_`.

    Parameters
    ----------
    classes : ndarray of shape (n_classes,)
        The labels, in the order of the logits.
    counts : ndarray of shape (n_classes,)
        The training images in each class, before any sampling.
    delivered : ndarray of shape (n_classes,)
        The expected count of each class in this epoch, after the sampler, mixing
        and sample weights. Base any correction of the prior on this.
    epoch : int, default=0
        The current epoch, from 0.
    n_epochs : int, default=1
        The number of epochs.
    device : torch.device, default=cpu
        The device of the logits.
    smoothing : float, default=0.0
        The label smoothing that the backbone's recipe specifies.
    features : Tensor or None, default=None
        The head's input for this batch.
    mixed : bool, default=False
        Whether this batch has been through Mixup or CutMix.
    memory : dict of Tensor, default={}
        The loss's own tensors, kept from batch to batch and in checkpoints.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.losses import TrainingState
    >>> counts, oversampled = np.array([90, 10]), np.array([75, 25])
    >>> TrainingState(np.array(["cat", "lynx"]), counts, oversampled).prior
    array([0.75, 0.25])
    """

    classes: np.ndarray
    counts: np.ndarray
    delivered: np.ndarray
    epoch: int = 0
    n_epochs: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    smoothing: float = 0.0
    features: torch.Tensor | None = None
    mixed: bool = False
    memory: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def progress(self) -> float:
        """From 0 in the first epoch to 1 in the last."""
        return compute_training_progress(self.epoch, self.n_epochs)

    @property
    def prior(self) -> np.ndarray:
        """`delivered` as proportions, where an absent class counts as one image."""
        counts = np.where(self.delivered > 0, self.delivered, 1.0)
        return counts / counts.sum()

    def tensor(self, values: Any) -> torch.Tensor:
        """Return `values` as float32 on the device. Call it in `prepare`."""
        return to_device(np.asarray(values, dtype=np.float32), self.device)


@dataclass
class TagState(TrainingState):
    """The `state_` of a multi-label loss. Each of `classes` is a tag.

    Parameters
    ----------
    classes, counts, delivered : ndarray of shape (n_tags,)
        As in `TrainingState`.
    epoch : int, default=0
        The current epoch, from 0.
    n_epochs : int, default=1
        The number of epochs.
    device : torch.device, default=cpu
        The device of the logits.
    smoothing : float, default=0.0
        Always 0 for tags.
    features : Tensor or None, default=None
        The head's input for this batch.
    mixed : bool, default=False
        Whether this batch has been through Mixup or CutMix.
    memory : dict of Tensor, default={}
        The loss's own tensors.
    n_rows : float
        The number of training images. `counts` and `delivered` count each tag's positives.
        With unknown labels, `delivered` is scaled up to all rows, and `counts` is not.

    Examples
    --------
    >>> from sklt.losses import Asymmetric
    >>> Asymmetric().build([90, 20], n_rows=100).state.prior
    array([0.9, 0.2])
    """

    n_rows: float = field(kw_only=True)

    @property
    def odds(self) -> np.ndarray:
        """Each tag's expected positives over its negatives, both at least one image."""
        return compute_tag_odds(self.delivered, self.n_rows)

    @property
    def prior(self) -> np.ndarray:
        """The fraction of the sampled images that have each tag."""
        return self.odds / (1 + self.odds)
