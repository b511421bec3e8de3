"""The common tutorial recipe on CIFAR-10-LT: python tutorial_recipe.py [epochs]."""

import sys

from sklearn.metrics import confusion_matrix

from sklt import LongTailImageClassifier
from sklt.augment import HorizontalFlip, RandomCrop
from sklt.datasets import fetch_cifar10_lt
from sklt.metrics import long_tail_report

data = fetch_cifar10_lt()
clf = LongTailImageClassifier(
    "resnet18", sampler="balanced", loss="focal",
    augment=[RandomCrop(4, "zeros"), HorizontalFlip()],
    optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=5e-4, schedule="cosine",
    batch_size=128, max_epochs=int(sys.argv[1]) if sys.argv[1:] else 200, random_state=0,
).fit(data.X, data.y)  # fmt: skip
predicted = clf.predict(data.X_test)
print(long_tail_report(data.y_test, predicted, data.y))
print(confusion_matrix(data.y_test, predicted))
