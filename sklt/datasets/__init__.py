"""Image directories, long-tailed splits, and the standard long-tailed data sets."""

from .._images import check_images
from ._directory import list_images, load_image_folder
from ._long_tail import make_long_tail
from ._standard import fetch_cifar10_lt, fetch_cifar100_lt, fetch_mnist_lt, load_digits_lt

__all__ = [
    "check_images",
    "fetch_cifar10_lt",
    "fetch_cifar100_lt",
    "fetch_mnist_lt",
    "list_images",
    "load_digits_lt",
    "load_image_folder",
    "make_long_tail",
]
