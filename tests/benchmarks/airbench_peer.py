"""Keller Jordan's `airbench` package, on our data and with Balanced Softmax."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score

from .common import measure_seconds


class _AddLogPrior(torch.nn.Module):
    """In training only, which makes its cross-entropy a Balanced Softmax."""

    def __init__(self, y):
        super().__init__()
        self.log_prior = torch.tensor(np.log(np.bincount(y) / len(y))).half().cuda()

    def forward(self, logits):
        return logits + self.log_prior if self.training else logits


@contextmanager
def _use_data_directory(X, y, X_test, y_test):
    """It reads `cifar10/` in the working directory, and downloads whatever is missing."""
    previous_directory = Path.cwd()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "cifar10").mkdir()
        for name, images, labels in [("train", X, y), ("test", X_test, y_test)]:
            part = {"images": torch.tensor(images), "labels": torch.tensor(labels).long()}
            torch.save({**part, "classes": []}, Path(directory, "cifar10", f"{name}.pt"))
        os.chdir(directory)
        try:
            yield
        finally:
            os.chdir(previous_directory)


def run_airbench(data, epochs):
    """Return the balanced accuracy of its 94% recipe, and the seconds that it trained."""
    _, y, _, y_test = data
    # Its import turns on cuDNN's autotuner, which must not carry over to our own fits.
    with _use_data_directory(*data), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        import airbench

        augment = {"flip": True, "translate": 2}
        models = []

        def train_model():
            loader = airbench.CifarLoader("cifar10", batch_size=1024, aug=augment, altflip=True)
            # Its even smoothing would swamp a class of 0.4%, and so undo the correction.
            options = {"epochs": epochs, "label_smoothing": 0.0, "verbose": False}
            network = airbench.make_net94().append(_AddLogPrior(y))
            models.append(airbench.train94(loader, make_net=lambda: network, **options))

        elapsed = measure_seconds(train_model)
        test = airbench.CifarLoader("cifar10", train=False)
        predicted = airbench.infer(models[0], test, tta_level=2).argmax(1).cpu()
    return balanced_accuracy_score(y_test, predicted), elapsed
