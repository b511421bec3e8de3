"""Factories of small classifiers, and callbacks that observe training."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from skorch.callbacks import Callback

from sklt import LongTailImageClassifier
from sklt.backbones import FastNet

ROOT = Path(__file__).parents[2]
_FULL_SIZE_RECIPE = FastNet().recipe(12_000, {"batch_size": 32})
SMALL_PRETRAINED = "resnet18.a1_in1k"


def make_linear_classifier(**params):
    defaults = {"backbone": "linear", "max_epochs": 12, "device": "cpu", "random_state": 0}
    return LongTailImageClassifier(**{**defaults, **params})


def make_tiny_classifier(**params):
    return make_linear_classifier(**{"backbone": FastNet(0.25), "max_epochs": 8, **params})


class FixedRecipeFastNet(FastNet):
    """Uses the augmentation and rates of a run on 12,000 images, whatever the number of rows."""

    def recipe(self, n_rows, overrides):
        return _FULL_SIZE_RECIPE


def save_random_weights(directory, name, **options):
    """Return a new timm model, and the file of its weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = timm.create_model(name, **options).eval()
    save_file(model.state_dict(), directory / f"{name}.safetensors")
    return model, directory / f"{name}.safetensors"


def have_same_probabilities(first, second, X, atol=0.0):
    return np.allclose(first.predict_proba(X), second.predict_proba(X), rtol=0, atol=atol)


def run_python(*arguments, **options):
    options = {"cwd": ROOT, "timeout": 400, **options}
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_ranks(module, *arguments):
    """Run a module under torchrun, as two ranks on the loopback address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    run_python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", *address, "-m", module, *arguments
    )


class BatchRecorder(Callback):
    """Records every batch, and the learning rate of every training step."""

    def initialize(self):
        self.train_, self.valid_, self.rates_ = [], [], []
        return self

    def on_batch_end(self, net, batch=None, training=None, **kwargs):
        (self.train_ if training else self.valid_).append([item.cpu().numpy() for item in batch])
        if training:
            self.rates_.append(net.optimizer_.param_groups[0]["lr"])
            self.optimizer_ = net.optimizer_

    def seen(self, batches):
        """Return the distinct images of `train_` or `valid_`."""
        return {image.tobytes() for images, _ in batches for image in images}


class FailOnTrainBegin(Callback):
    """Fails a test in which training must not start."""

    def on_train_begin(self, net, **kwargs):
        raise AssertionError("training started")
