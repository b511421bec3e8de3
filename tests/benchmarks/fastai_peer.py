"""fastai's `fine_tune` with a class-weighted loss, as a script for an environment of its own.

    python -m venv ../fastai && ../fastai/bin/pip install fastai timm
    ../fastai/bin/python tests/benchmarks/fastai_peer.py <directory with train/ and test/>

Its last line of output is JSON: the balanced accuracy, and the seconds that it took to fit.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from fastai.vision import all as fastai
from sklearn.metrics import balanced_accuracy_score

MODEL = "convnext_tiny.fb_in22k"


def fit_learner(files, epoch_count, precision):
    block = fastai.DataBlock(
        (fastai.ImageBlock, fastai.CategoryBlock),
        get_y=fastai.parent_label,
        # No validation split, so that every image trains.
        splitter=fastai.IndexSplitter([]),
        # The default crop can cut off a defect.
        item_tfms=fastai.Resize(224, method="squish"),
        batch_tfms=fastai.aug_transforms(),
    )
    loaders = block.dataloaders(files, bs=32)
    counts = np.bincount([loaders.vocab.o2i[file.parent.name] for file in files])
    weights = torch.tensor(counts.mean() / counts, dtype=torch.float32, device=loaders.device)
    loss = fastai.CrossEntropyLossFlat(weight=weights)
    learner = fastai.vision_learner(loaders, MODEL, loss_func=loss)
    if precision == "bfloat16":
        # Autocast is applied here, so that it covers the CPU as well as CUDA.
        autocast = torch.autocast(loaders.device.type, torch.bfloat16)
        learner.model.forward = autocast(learner.model.forward)
        learner.model.register_forward_hook(lambda module, inputs, logits: logits.float())
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(epoch_count)
    return learner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    fastai.set_seed(args.seed)
    train, test = (
        fastai.get_image_files(args.directory / split).sorted() for split in ("train", "test")
    )

    start = time.perf_counter()
    learner = fit_learner(train, args.epochs, args.precision)
    seconds = time.perf_counter() - start

    with learner.no_bar():
        probabilities, _ = learner.get_preds(dl=learner.dls.test_dl(test))
    labels = [learner.dls.vocab.o2i[file.parent.name] for file in test]
    accuracy = balanced_accuracy_score(labels, probabilities.argmax(1))
    print(json.dumps({"accuracy": accuracy, "seconds": seconds}))


if __name__ == "__main__":
    main()
