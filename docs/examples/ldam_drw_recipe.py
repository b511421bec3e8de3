"""LDAM-DRW (Cao et al. 2019) on CIFAR-10-LT: python ldam_drw_recipe.py [epochs]."""

import sys

from sklt import LongTailImageClassifier
from sklt.augment import HorizontalFlip, RandomCrop
from sklt.datasets import fetch_cifar10_lt
from sklt.metrics import long_tail_report


def schedule(progress):
    """Five warm-up epochs of 200, then a hundredth at 80% and again at 90%."""
    warm_up = min(1, (int(progress * 200) + 1) / 5)
    return warm_up * 0.01 ** ((progress >= 0.8) + (progress >= 0.9))


data = fetch_cifar10_lt()
clf = LongTailImageClassifier(
    "resnet32", loss="ldam_drw", augment=[RandomCrop(4, "zeros"), HorizontalFlip()],
    optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=2e-4, schedule=schedule,
    batch_size=128, max_epochs=int(sys.argv[1]) if sys.argv[1:] else 200, random_state=0,
).fit(data.X, data.y)  # fmt: skip
print(long_tail_report(data.y_test, clf.predict(data.X_test), data.y))
