"""A fitted model as a plain skorch net, for `net_`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._images import ImageLoader, ImageSource
from ._decision import Decision
from ._fitted import FittedModel


def as_skorch_net(
    model: FittedModel, decision: Decision, read_source: Callable[[Any], ImageSource]
) -> Any:
    """Return a net that shares the model's weights, and reads `X` with `read_source`."""
    from skorch import NeuralNetClassifier
    from skorch.history import History

    class FittedNet(NeuralNetClassifier):
        def predict(self, X: Any) -> np.ndarray:
            # skorch's `predict` takes the argmax, whatever the decision rule.
            return replace(decision, classes=self.classes).predict_labels(self.predict_proba(X))

        def __reduce__(self) -> Any:
            # skorch's `__setstate__` fails on pickled tensors under `weights_only=True`.
            return as_skorch_net, (model, decision, read_source)

    net = FittedNet(
        model.network,
        classes=np.arange(len(decision.classes)),
        dataset=partial(_create_loader, model, read_source),
        iterator_valid=_iter_batches,
        predict_nonlinearity=decision.compute_probabilities,
        device=model.device,
    )
    # Once trimmed, skorch itself explains why it cannot train further.
    net.initialize().trim_for_prediction()
    net.history = History(model.history)
    return net


def _create_loader(
    model: FittedModel, read_source: Callable[[Any], ImageSource], X: Any, y: Any
) -> ImageLoader:
    return ImageLoader(read_source(X), model.format).to(model.device)


def _iter_batches(loader: ImageLoader, **_: Any) -> Iterator[tuple[torch.Tensor, None]]:
    batch_rows = loader.split_prediction_batches(np.arange(len(loader)))
    return ((images, None) for images in loader.iter_batches(batch_rows))
