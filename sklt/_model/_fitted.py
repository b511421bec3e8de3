"""A fitted model: everything that prediction needs, and no training image."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._cache import Cache
from .._images import ImageLoader, ImageSource, InputFormat
from .._utils.device import has_bfloat16, is_available
from ._decision import Decision
from ._head import Head
from ._in_distribution import InDistributionScorer
from ._inference import Embedder
from ._network import Network

_CHUNK_LOGITS = 2**20


@dataclass
class FittedModel:
    """The result of one fit.

    Attributes
    ----------
    network : Network
    backbone : Backbone
        What builds the encoder again when a file is loaded.
    format : InputFormat
    decision : Decision
    in_distribution_scorer : InDistributionScorer
        It stays on the CPU.
    device, precision
        Where and how it predicts.
    recipe : dict
        What each "auto" became. It is a report: prediction does not read it.
    history : list of dict
        One row for each epoch of the main stage.
    """

    network: Network
    backbone: Any
    format: InputFormat
    decision: Decision
    in_distribution_scorer: InDistributionScorer
    device: torch.device
    precision: str
    recipe: dict[str, Any]
    history: list[dict[str, Any]]

    def __post_init__(self) -> None:
        self.network.zero_grad()
        self.network.to(self.device).eval()

    def _create_embedder(
        self, source: ImageSource, cache: Cache | None, verbose: Any
    ) -> tuple[Embedder, ImageLoader]:
        embedder = Embedder(self.network.encoder, self.device, self.precision, cache, verbose)
        # A frozen backbone's features are cached, so its pixels are never read twice.
        return embedder, ImageLoader(source, self.format, None if self.backbone.frozen else cache)

    def compute_features(
        self, source: ImageSource, cache: Cache | None = None, verbose: Any = False
    ) -> np.ndarray:
        embedder, loader = self._create_embedder(source, cache, verbose)
        return embedder(loader)

    def compute_scores(
        self,
        source: ImageSource,
        cache: Cache | None = None,
        verbose: Any = False,
        transform: Callable[[torch.Tensor], Any] = torch.Tensor.numpy,
    ) -> np.ndarray:
        """Return `transform` of the logits, which are before the temperature and target prior.

        It is applied chunk by chunk, so only its result takes memory in proportion to N.
        """
        return self.map_features(
            lambda features, head: [transform(head.scores(head(features)))], source, cache, verbose
        )[0]

    def compute_in_distribution_scores(
        self, source: ImageSource, cache: Cache | None = None, verbose: Any = False
    ) -> np.ndarray:
        return self.map_features(
            lambda features, head: [self.in_distribution_scorer(features, head)],
            source,
            cache,
            verbose,
        )[0]

    def compute_scores_and_in_distribution(
        self, source: ImageSource, cache: Cache | None = None, verbose: Any = False
    ) -> tuple[torch.Tensor, ...]:
        """Return both from one pass through the network."""

        def compute_both(features: torch.Tensor, head: Head) -> list[torch.Tensor]:
            return [head.scores(head(features)), self.in_distribution_scorer(features, head)]

        return tuple(map(torch.from_numpy, self.map_features(compute_both, source, cache, verbose)))

    @torch.no_grad()
    def map_features(
        self,
        function: Callable[[torch.Tensor, Head], list[Any]],
        source: ImageSource,
        cache: Cache | None,
        verbose: Any,
    ) -> list[np.ndarray]:
        """Return each of `function`'s outputs for all rows."""
        head, results, start = self._copy_to_cpu(self.network.head), list[np.ndarray](), 0
        embedder, loader = self._create_embedder(source, cache, verbose)
        if embedder.cache is None:
            batches = (batch for _, batch in embedder.iter_batches(loader, np.arange(len(source))))
        else:
            batches = (batch for batch in torch.from_numpy(embedder(loader)).split(4096))
        chunk_rows = max(1, _CHUNK_LOGITS // len(head.bias))
        for features in (chunk for batch in batches for chunk in batch.split(chunk_rows)):
            # In float64, so that a row's result does not depend on the other rows of its chunk.
            outputs = list(map(np.asarray, function(features.double(), head)))
            results = results or [np.empty((len(source), *o.shape[1:]), o.dtype) for o in outputs]
            for result, output in zip(results, outputs):
                result[start : start + len(output)] = output
            start += len(features)
        return results

    def _copy_to_cpu(self, module: Any) -> Any:
        return module if self.device.type == "cpu" else copy.deepcopy(module).cpu()

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        # A pickle must open on a machine that lacks the device, or its bfloat16.
        return {**vars(self), "network": self._copy_to_cpu(self.network)}, has_bfloat16(self.device)

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        fields, had_bfloat16 = state
        vars(self).update(fields)
        if not is_available(self.device):
            self.device = torch.device("cpu")
        if had_bfloat16 and not has_bfloat16(self.device):
            self.precision = "float32"
        self.network.to(self.device)
