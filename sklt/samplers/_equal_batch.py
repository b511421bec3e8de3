"""Batches that hold equally many rows of each class."""

from dataclasses import replace

import numpy as np

from .._utils.rows import draw_in_cycles, split_rows_by_class
from ._base import Plan, Sampler, TrainingSet


class EqualBatchSampler(Sampler):
    """Put equally many rows of each class in every batch (EMSGD).

    If the classes do not divide the batch size, they fill the remainder in round-robin order.
    Each class is read from a shuffled queue that lasts across epochs, so every row is
    used before any row of its class is repeated.

    Parameters
    ----------
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    References
    ----------
    Y.-G. Qian et al., "EMSGD: An Improved Learning Algorithm of Neural Networks with
    Imbalanced Data", IEEE Access 8, 2020.

    Examples
    --------
    >>> from sklt.samplers import EqualBatchSampler
    >>> y = ["cat"] * 7 + ["lynx"]
    >>> batch = next(iter(EqualBatchSampler().batches(y, batch_size=4)))
    >>> sorted(y[row] for row in batch)
    ['cat', 'cat', 'lynx', 'lynx']
    """

    depends_on_rows = False

    def class_mass(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return np.ones(len(counts))

    def plan(self, data: TrainingSet) -> Plan:
        y, batch_size, rng = data.y, data.batch_size, data.rng
        codes = np.unique(y, return_inverse=True)[1]
        queues = [_ShuffledQueue(rows, rng) for rows in split_rows_by_class(codes)]
        n_classes, n_batches = len(queues), -(-len(y) // batch_size)
        # Classes repeat in a fixed order, so their counts in a batch differ by one at most.
        # The order is reshuffled only where a batch and a pass over it end together.
        period = int(np.lcm(batch_size, n_classes))
        class_stream = _ShuffledQueue(np.arange(n_classes), rng, n_passes=period // n_classes)

        def draw(progress: float) -> np.ndarray:
            drawn = class_stream.pop_items(n_batches * batch_size)
            rows = np.empty(len(drawn), dtype=np.int64)
            for queue, positions in zip(queues, split_rows_by_class(drawn)):
                rows[positions] = queue.pop_items(len(positions))
            return rows

        return replace(super().plan(data), draw=draw, epoch_size=n_batches * batch_size)


class _ShuffledQueue:
    """Items in shuffled order, reshuffled after `n_passes` passes over them."""

    def __init__(self, items: np.ndarray, rng: np.random.Generator, n_passes: int = 1) -> None:
        self._items = items
        self._rng = rng
        self._n_passes = n_passes
        self._pending = items[:0]

    def pop_items(self, size: int) -> np.ndarray:
        if size > len(self._pending):
            n_items = len(self._items)
            n_shuffles = -(-(size - len(self._pending)) // (n_items * self._n_passes))
            shuffles = draw_in_cycles(self._items, n_shuffles * n_items, self._rng)
            refill = np.tile(shuffles.reshape(n_shuffles, n_items), self._n_passes)
            self._pending = np.concatenate([self._pending, refill.ravel()])
        taken, self._pending = self._pending[:size], self._pending[size:]
        return taken
