"""The peers on JPEG files: a plain timm loop, and the host's cores when they only decode."""

import multiprocessing
from functools import partial
from itertools import islice

import joblib
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from .common import measure_seconds

BATCH_SIZE = 128
# Forked workers do not import torch again, which would count against the peer.
_CONTEXT = multiprocessing.get_context("fork")


def _decode_file(path):
    Image.open(path).convert("RGB")


def measure_decoding_rate(paths):
    """Return the images per second that Pillow decodes, with a process for each core."""
    with _CONTEXT.Pool(joblib.cpu_count()) as pool:
        return len(paths) / measure_seconds(partial(pool.map, _decode_file, paths, 32))


class _FileDataset(Dataset):
    def __init__(self, paths, y, side):
        self.paths, self.y = paths, y
        resize, normalize = transforms.Resize((side, side)), transforms.Normalize(0.45, 0.23)
        self.transform = transforms.Compose([resize, transforms.ToTensor(), normalize])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.y[index]


def measure_timm_rate(name, side, paths, y, training):
    """Return the images per second of one epoch, once the workers and the kernels are warm."""
    is_cuda = torch.cuda.is_available()
    device = torch.device("cuda" if is_cuda else "cpu")
    loader = DataLoader(
        _FileDataset(paths, y, side),
        BATCH_SIZE,
        shuffle=training,
        num_workers=joblib.cpu_count(),
        pin_memory=is_cuda,
        persistent_workers=True,
        multiprocessing_context=_CONTEXT,
    )
    model = timm.create_model(name, num_classes=int(y.max()) + 1, img_size=side)
    model.to(device).train(training)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def run_epoch(batches):
        outputs = []
        for images, labels in batches:
            with (
                torch.autocast(device.type, torch.bfloat16, is_cuda),
                torch.set_grad_enabled(training),
            ):
                logits = model(images.to(device, non_blocking=True))
            if training:
                optimizer.zero_grad()
                F.cross_entropy(logits.float(), labels.to(device, non_blocking=True)).backward()
                optimizer.step()
            outputs.append(logits.detach())
        return torch.cat(outputs).cpu()

    run_epoch(islice(loader, 3))
    # `iter` waits for the batches that the warm-up prefetched, so it is not timed.
    return len(paths) / measure_seconds(partial(run_epoch, iter(loader)))
