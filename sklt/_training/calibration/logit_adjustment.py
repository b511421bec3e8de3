"""Post-hoc logit adjustment, for a network that has memorised its rare classes.

Such a network predicts them too seldom on new images, so its prior is not the one that it
was trained for.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize, minimize_scalar
from scipy.special import logsumexp

from ..._images import ImageLoader
from ..._model import Head, Network
from ..._targets import Targets
from ..._utils.device import autocast
from ...backbones import LogitSettings

N_MOSAICS = 1000
_TAU_STD, _LOG_TEMPERATURE_STD = 0.2, 0.7
# Fine-tuning leaves a network overconfident: the best temperatures on real data lie from 1 to 2.
_FINETUNED_TEMPERATURE, _FINETUNED_LOG_TEMPERATURE_STD = 1.4, 0.4
# Beyond this many deviations, the penalty on a high temperature is linear: a network that has
# memorised noise needs a far higher one.
_HUBER_THRESHOLD = 1.2


@dataclass(frozen=True)
class LogitAdjustment:
    """Divides a head's logits by `temperature`, and subtracts `tau * log(class counts)`."""

    tau: float = 0.0
    temperature: float = 1.0

    #: False leaves the bias unscaled, since it may hold a prior that is not uniform.
    scales_bias: bool = True

    @torch.no_grad()
    def apply_to(self, head: Head, class_counts: np.ndarray) -> Head:
        """Fold the adjustment into `head`, so that saved and exported models need no extra step."""
        for weight in (head.anchor, head.delta, *([head.bias] if self.scales_bias else [])):
            weight /= self.temperature
        if self.tau:
            head.lean(class_counts**-self.tau)
        return head


@torch.enable_grad()
def estimate_from_held_out(
    logits: torch.Tensor, targets: Targets, class_counts: np.ndarray | None = None
) -> LogitAdjustment:
    """Return the adjustment of least balanced log loss on rows that the model did not train on.

    A fine-tuned network passes its training `class_counts`; otherwise tau is 0. Gaussian priors
    keep the adjustment near its typical value where the rows are few, or have no errors.
    """
    if np.count_nonzero(targets.counts) < 2:
        return LogitAdjustment()
    counts = np.ones(logits.shape[1]) if class_counts is None else class_counts
    # A class with no held-out row could only lose, so it is left out of the softmax.
    is_present, codes = (
        torch.from_numpy(targets.counts > 0),
        np.unique(targets.y, return_inverse=True)[1],
    )
    log_counts, weights = map(
        torch.from_numpy, (np.log(counts), targets.compute_balanced_weights())
    )
    prior_means, prior_stds = torch.zeros(2), torch.tensor([_TAU_STD, _LOG_TEMPERATURE_STD])
    if class_counts is not None:
        prior_means[1] = math.log(_FINETUNED_TEMPERATURE)
        prior_stds[1] = _FINETUNED_LOG_TEMPERATURE_STD

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, requires_grad=True)
        adjusted = logits.double() / parameters[1].exp() - parameters[0] * log_counts
        loss = compute_held_out_loss(adjusted[:, is_present], codes, weights)
        deviations = (parameters - prior_means) / prior_stds
        excess = (deviations[1] - _HUBER_THRESHOLD).relu()
        loss = loss + (deviations.square().sum() - excess.square()) / 2
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    bounds = [(-1.0, 1.0), (-3.0, 3.0)]
    tau, log_temperature = minimize(compute_loss, np.zeros(2), jac=True, bounds=bounds, tol=1e-5).x
    return LogitAdjustment(0.0 if class_counts is None else float(tau), math.exp(log_temperature))


def compute_held_out_loss(
    logits: torch.Tensor, y: np.ndarray, weights: torch.Tensor
) -> torch.Tensor:
    """Return the weighted sum of the rows' log losses."""
    return weights @ F.cross_entropy(logits.double(), torch.from_numpy(y), reduction="none")


def estimate_from_mosaics(
    network: Network,
    precision: str,
    loader: ImageLoader,
    targets: Targets,
    prior: np.ndarray | None,
    settings: LogitSettings,
    rng: np.random.Generator,
) -> LogitAdjustment:
    """Return the adjustment of a network that was trained from scratch.

    A rare class has no images to hold out, so mosaics substitute for new images. Each joins
    the quadrants of four training images of one class: it keeps what the class has in common,
    and breaks what was memorised of each image. New images are taken to need `settings.tilt`
    times the gap between mosaics and training images.
    """
    adjustment, head = LogitAdjustment(0.0, 1 / settings.sharpen, False), network.head
    log_counts = np.log(np.maximum(targets.sample_counts, 1))
    if head.cosine or head.sigmoid or prior is None or not (settings.tilt and np.ptp(log_counts)):
        return adjustment
    rows_per_class = -(-min(N_MOSAICS, 2 * targets.n_images) // len(log_counts))
    draws = np.array(
        [
            np.concatenate(
                [np.resize(rows, rows_per_class) for rows in targets.shuffle_strata(rng)]
            )
            for _ in range(4)
        ]
    )
    network = Network(network.encoder, adjustment.apply_to(copy.deepcopy(head), log_counts)).eval()
    logits = np.concatenate(list(_iter_logits(network, precision, loader, draws)), 1)
    seen, unseen = (_fit_balancing_tau(part - np.log(prior), log_counts) for part in logits)
    # A network that under-predicts rare classes even on its training images needs that too.
    return replace(adjustment, tau=max(seen, 0) + settings.tilt * max(unseen - seen, 0))


def _iter_logits(
    network: Network, precision: str, loader: ImageLoader, draws: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield 2×N×K logits: of the rows in the first draw, and of the mosaics of all four."""
    chunks = loader.split_prediction_batches(np.arange(draws.shape[1]))
    batches = loader.iter_batches([rows[chunk] for chunk in chunks for rows in draws])
    for parts in zip(*[batches] * 4):
        with torch.no_grad():
            with autocast(loader.device, precision):
                features = [network.encoder(images) for images in (parts[0], _make_mosaics(parts))]
            logits = [network.head.scores(network.head(each)) for each in features]
        yield torch.stack(logits).cpu().numpy()


def _make_mosaics(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    height, width = parts[0].shape[2:]
    left = torch.arange(width, device=parts[0].device) < width // 2
    top = torch.arange(height, device=parts[0].device)[:, None] < height // 2
    return torch.where(top, parts[0].where(left, parts[1]), parts[2].where(left, parts[3]))


def _fit_balancing_tau(logits: np.ndarray, log_counts: np.ndarray) -> float:
    """Return the maximum-likelihood tau, given the logits of equally many images of each class."""
    centred = log_counts - log_counts.mean()

    def compute_log_loss(tau: float) -> float:
        # The labels' own term is constant, since `centred` sums to 0 over them.
        return logsumexp(logits - tau * centred, axis=1).mean()

    return float(minimize_scalar(compute_log_loss, bounds=(-1.5, 1.5), method="bounded").x)
