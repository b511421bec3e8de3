"""Steps that blend two images, and their labels."""

import math

import numpy as np
import torch
from sklearn.base import BaseEstimator

from .._utils.device import to_device
from .._utils.params import check_number
from ._base import compute_outer_product, draw_boxes

type Masks = tuple[np.ndarray, np.ndarray]


class Mixing(BaseEstimator):
    """Base class of the mixing steps. A subclass writes `masks`.

    Each image is blended with a second one, its partner, and so are their labels.

    Parameters
    ----------
    alpha : float, default=1.0
        The partner's mixing weight is drawn from Beta(alpha, alpha).
    p : float, default=1.0
        The probability that a batch is mixed.

    Examples
    --------
    >>> import numpy as np
    >>> import torch
    >>> from sklt.augment import Mixing
    >>> class LeftStrip(Mixing):
    ...     def masks(self, shares, height, width, rng):
    ...         columns = np.arange(width) < width * shares[:, None]
    ...         return np.ones((len(shares), height)), 1.0 * columns
    >>> images = torch.rand(8, 3, 32, 32)
    >>> mixed, shares = LeftStrip().mix(images, images.flip(0), np.random.default_rng(0))
    >>> mixed.shape, len(shares)
    (torch.Size([8, 3, 32, 32]), 1)
    """

    _per_image = False

    def __init__(self, alpha: float = 1.0, p: float = 1.0) -> None:
        self.alpha = alpha
        self.p = p

    def masks(self, shares: np.ndarray, height: int, width: int, rng: np.random.Generator) -> Masks:
        """Return N×H and N×W factors whose outer product is the partner's weight by pixel.

        `shares` holds the N mixing weights (λ) that were drawn from the Beta distribution.
        """
        raise NotImplementedError(f"{type(self).__name__} must define masks.")

    def chance(self, epoch: int, n_epochs: int) -> float:
        """Return the probability that a batch of this epoch is mixed."""
        return check_number("p", self.p, 0, 1)

    def partner_mass(self, counts: np.ndarray) -> np.ndarray | None:
        """Return each class's unnormalised probability as a partner, given the sampled counts.

        None takes partners from the batch itself.
        """
        return None

    def mix(
        self, images: torch.Tensor, partners: torch.Tensor, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mixed images, and the partner's weight: one for the batch, or one each."""
        n_draws = len(images) if self._per_image else 1
        rows, columns, weights = self._draw_masks(n_draws, images.shape[2], images.shape[3], rng)
        mixed = images.lerp(partners, compute_outer_product(rows, columns, images).to(images.dtype))
        return mixed, to_device(weights, images.device)

    def mean_share(self, height: int, width: int) -> float:
        """Return the partner's expected weight, below 0.5 if boxes are cut at the edges."""
        return float(self._draw_masks(4096, height, width, np.random.default_rng(0))[2].mean())

    def _draw_masks(
        self, n: int, height: int, width: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        alpha = check_number("alpha", self.alpha, 0, above=True)
        rows, columns = self.masks(rng.beta(alpha, alpha, n), height, width, rng)
        return rows, columns, rows.mean(1) * columns.mean(1)


class Mixup(Mixing):
    """Blend each image linearly with another of its batch.

    Parameters
    ----------
    alpha : float, default=1.0
        The partner's mixing weight is drawn from Beta(alpha, alpha), once a batch.
    p : float, default=1.0
        The probability that a batch is mixed.

    References
    ----------
    H. Zhang, M. Cisse, Y. N. Dauphin and D. Lopez-Paz, "mixup: Beyond Empirical Risk
    Minimization", ICLR 2018.

    Examples
    --------
    >>> import numpy as np
    >>> import torch
    >>> from sklt.augment import Mixup
    >>> images = torch.rand(8, 3, 32, 32)
    >>> mixed, shares = Mixup(alpha=0.2).mix(images, images.flip(0), np.random.default_rng(0))
    >>> mixed.shape, len(shares)
    (torch.Size([8, 3, 32, 32]), 1)
    """

    def masks(self, shares: np.ndarray, height: int, width: int, rng: np.random.Generator) -> Masks:
        return np.repeat(shares[:, None], height, axis=1), np.ones((len(shares), width))


class CutMix(Mixing):
    """Paste into each image a box from another of its batch.

    Parameters
    ----------
    alpha : float, default=1.0
        The box's area fraction is drawn from Beta(alpha, alpha), once a batch.
    p : float, default=0.5
        The probability that a batch is mixed.

    References
    ----------
    S. Yun et al., "CutMix: Regularization Strategy to Train Strong Classifiers with
    Localizable Features", ICCV 2019.

    Examples
    --------
    >>> import numpy as np
    >>> import torch
    >>> from sklt.augment import CutMix
    >>> images = torch.rand(8, 3, 32, 32)
    >>> mixed, shares = CutMix().mix(images, images.flip(0), np.random.default_rng(0))
    >>> mixed.shape, len(shares)
    (torch.Size([8, 3, 32, 32]), 1)
    """

    def __init__(self, alpha: float = 1.0, p: float = 0.5) -> None:
        super().__init__(alpha, p)

    def masks(self, shares: np.ndarray, height: int, width: int, rng: np.random.Generator) -> Masks:
        rows, columns = draw_boxes(np.sqrt(shares), (height, width), rng)
        return rows.astype(float), columns.astype(float)


class CMO(CutMix):
    """CutMix whose boxes come from images drawn with class-balanced sampling.

    The first and last 2% of the epochs are not mixed.

    Parameters
    ----------
    alpha : float, default=1.0
        The box's area fraction is drawn from Beta(alpha, alpha), once a batch.
    p : float, default=0.5
        The probability that a batch is mixed.

    References
    ----------
    S. Park et al., "The Majority Can Help the Minority: Context-Rich Minority Oversampling
    for Long-Tailed Classification", CVPR 2022.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.augment import CMO
    >>> CMO().partner_mass(np.array([900, 100]))
    array([1., 1.])
    >>> [CMO().chance(epoch, n_epochs=100) for epoch in (0, 50, 99)]
    [0.0, 0.5, 0.0]
    """

    def chance(self, epoch: int, n_epochs: int) -> float:
        margin = n_epochs // 50
        return super().chance(epoch, n_epochs) if margin <= epoch < n_epochs - margin else 0.0

    def partner_mass(self, counts: np.ndarray) -> np.ndarray:
        return (counts > 0).astype(float)


class TailMix(Mixing):
    """Mixup or CutMix, drawn for each image, with a partner that favours rare classes.

    A partner's class is drawn in proportion to the square root of its count after sampling.
    The last tenth of the epochs is not mixed, so that training ends on ordinary images.

    Parameters
    ----------
    alpha : float, default=1.0
        The partner's mixing weight is drawn from Beta(alpha, alpha).
    p : float, default=1.0
        The probability that a batch is mixed.

    Examples
    --------
    >>> import numpy as np
    >>> import torch
    >>> from sklt.augment import TailMix
    >>> images = torch.rand(8, 3, 32, 32)
    >>> mixed, shares = TailMix().mix(images, images.flip(0), np.random.default_rng(0))
    >>> mixed.shape, len(shares)
    (torch.Size([8, 3, 32, 32]), 8)
    """

    _per_image = True

    def chance(self, epoch: int, n_epochs: int) -> float:
        return super().chance(epoch, n_epochs) if epoch < math.ceil(0.9 * n_epochs) else 0.0

    def partner_mass(self, counts: np.ndarray) -> np.ndarray:
        return np.sqrt(counts)

    def masks(self, shares: np.ndarray, height: int, width: int, rng: np.random.Generator) -> Masks:
        is_mixup = rng.random((len(shares), 1)) < 0.5
        mixup, cutmix = (step.masks(shares, height, width, rng) for step in (Mixup(), CutMix()))
        return np.where(is_mixup, mixup[0], cutmix[0]), np.where(is_mixup, mixup[1], cutmix[1])
