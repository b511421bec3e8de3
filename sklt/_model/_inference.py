"""Running an encoder over images, in evaluation mode and without gradients."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .._cache import Cache, compute_fingerprint
from .._images import ImageLoader
from .._utils.device import autocast
from .._utils.distributed import check_ranks_match, gather_from_ranks, get_rank_and_world_size
from .._utils.progress import create_progress_bar
from ._network import Encoder

# A copy from a GPU waits for all queued work, so features are copied in blocks of this size.
_TRANSFER_BYTES = 2**25
type FeatureBatch = tuple[np.ndarray, torch.Tensor]


class Embedder:
    """Features of images, each computed once if there is a cache.

    With `is_distributed`, every rank of `torchrun` must make the same calls, and embeds a shard.
    """

    def __init__(
        self,
        encoder: Encoder,
        device: torch.device,
        precision: str,
        cache: Cache | None,
        verbose: Any,
        is_distributed: bool = False,
    ) -> None:
        self.encoder, self.device, self.precision = encoder, device, precision
        # Without weights, the features are the pixels, which are cheap to read again.
        self.cache = cache if next(encoder.parameters(), None) is not None else None
        self.verbose, self.is_distributed = verbose, is_distributed

    def iter_batches(self, loader: ImageLoader, rows: np.ndarray) -> Iterator[FeatureBatch]:
        """Yield rows and their features on the CPU, in order."""
        block_bytes = 0 if self.device.type == "cpu" else _TRANSFER_BYTES
        return _copy_to_host(self._encode_batches(loader.to(self.device), rows), block_bytes)

    def _encode_batches(self, loader: ImageLoader, rows: np.ndarray) -> Iterator[FeatureBatch]:
        chunks = loader.split_prediction_batches(rows)
        if self.encoder.training or self.encoder.body.training:
            self.encoder.eval()
        verbose = self.verbose if len(chunks) > 1 else False
        with create_progress_bar(verbose, "Embedding", len(rows), "image") as bar:
            for chunk, images in zip(chunks, loader.iter_batches(chunks)):
                with torch.no_grad(), autocast(self.device, self.precision):
                    features = self.encoder(images)
                yield chunk, features
                bar.update(len(chunk))

    def __call__(self, loader: ImageLoader, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the features of every image, or of `rows`, which must be sorted."""
        requested = np.arange(len(loader)) if rows is None else rows
        rank, world_size = get_rank_and_world_size()
        if not self.is_distributed or world_size == 1:
            return self._embed_rows(loader, requested)
        check_ranks_match(lambda: compute_fingerprint((requested, loader.source.get_digests())))
        # A row has the same rank in every call, whose cache may already hold it.
        owners = requested % world_size
        features = np.empty((len(requested), self.encoder.n_features), dtype=np.float32)
        shards = gather_from_ranks(self._embed_rows(loader, requested[owners == rank]))
        for owner, shard in enumerate(shards):
            features[owners == owner] = shard
        return features

    def _embed_rows(self, loader: ImageLoader, rows: np.ndarray) -> np.ndarray:
        features = np.empty((len(rows), self.encoder.n_features), dtype=np.float32)

        def compute_rows(indices: np.ndarray) -> Iterator[np.ndarray]:
            for chunk, batch in self.iter_batches(loader, rows[indices]):
                done = np.searchsorted(rows, chunk)
                features[done] = batch.numpy()
                yield done[loader.source.match_digests(chunk)]

        encoder, cache = self.encoder, self.cache
        is_trainable = not encoder.identity and any(p.requires_grad for p in encoder.parameters())
        # Within one fit, the features of weights that train are not needed twice.
        if cache is None or not len(rows) or (is_trainable and cache.directory is None):
            for _ in compute_rows(np.arange(len(rows))):
                pass
        else:
            self._fill_cache(cache, loader, rows, features, compute_rows)
        return features

    def store_features(self, loader: ImageLoader, rows: np.ndarray, features: np.ndarray) -> None:
        """Cache `features` of `rows` that another encoder has computed as part of its own."""

        def select_unmodified(indices: np.ndarray) -> Iterator[np.ndarray]:
            yield indices[loader.source.match_digests(rows[indices])]

        if self.cache is not None:
            self._fill_cache(self.cache, loader, rows, features, select_unmodified)

    def _fill_cache(
        self,
        cache: Cache,
        loader: ImageLoader,
        rows: np.ndarray,
        features: np.ndarray,
        compute_rows: Callable[[np.ndarray], Iterator[np.ndarray]],
    ) -> None:
        weights = self.encoder.identity or compute_fingerprint(self.encoder.eval())
        namespace = (weights, loader.format.cache_key, self.device.type, self.precision)
        cache.fill_rows(features, namespace, loader.source.get_keys(rows, cache), compute_rows)


def _copy_to_host(batches: Iterable[FeatureBatch], block_bytes: int) -> Iterator[FeatureBatch]:
    """Yield the batches on the CPU, joined into blocks of at least `block_bytes`."""
    iterator = iter(batches)
    for first in iterator:
        block, byte_count = [first], first[1].nbytes
        while byte_count < block_bytes and (batch := next(iterator, None)):
            block.append(batch)
            byte_count += batch[1].nbytes
        rows, features = zip(*block)
        yield np.concatenate(rows), torch.cat(features).cpu()
