"""Error messages that list the unreadable images and the remedy for each."""

import multiprocessing
import textwrap
from collections import defaultdict
from typing import Any

from PIL import Image, UnidentifiedImageError

from ._decode import MAX_PIXELS
from ._items import get_item_name, get_path

#: The formats for which Pillow may need a plug-in.
PLUGIN_EXTENSIONS = (".avif", ".heic", ".heif", ".jxl")
_MAX_LISTED_REASONS = 8
_MAX_LISTED_CHARACTERS = 600


def describe_failure(error: Exception, item: Any) -> str:
    path = get_path(item)
    if isinstance(error, Image.DecompressionBombError):
        return f"exceeds {MAX_PIXELS:,} pixels or PIL.Image.MAX_IMAGE_PIXELS; downscale it"
    if isinstance(error, UnidentifiedImageError):
        reason = "empty, corrupt, or in a format that Pillow does not support (see loader=)"
        if path.lower().endswith(PLUGIN_EXTENSIONS) or multiprocessing.parent_process():
            reason += (
                "; a plug-in such as pillow-heif must be registered in each worker process, "
                "so register it inside the loader, or use n_jobs=1"
            )
        return reason
    if "Decoding of color planes failed" in str(error):
        return (
            "an AVIF that is corrupt, or exceeds AV1's limit of 35,651,584 pixels a frame; "
            "downscale it, save it in another format, or read it with loader="
        )
    if "MAX_TEXT" in str(error):
        return (
            "its colour profile or text chunk exceeds Pillow's limit; save it without "
            "them, or raise PIL.PngImagePlugin.MAX_TEXT_CHUNK"
        )
    if isinstance(error, IsADirectoryError):
        return "a directory; list its files with sklt.datasets.list_images"
    if isinstance(error, FileNotFoundError) and "://" in path:
        return "a URL; download it, and pass its path or its bytes"
    if isinstance(error, FileNotFoundError) and "*" in path:
        return "a glob pattern, not a file; pass sorted(glob.glob(pattern))"
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return textwrap.shorten(reason, 200)


def make_read_error(items: list[Any], reasons: list[str]) -> ValueError:
    """Return one error for all the rows whose reason is not empty."""
    names = defaultdict(list)
    for row, reason in enumerate(reasons):
        if reason:
            names[reason].append(get_item_name(items[row], row))
    lines = []
    for reason, group in list(names.items())[:_MAX_LISTED_REASONS]:
        count = max(1, _MAX_LISTED_CHARACTERS // len(names) // (len(group[0]) + 2))
        suffix = f" and {len(group) - count} more" if len(group) > count else ""
        lines.append(f"  {', '.join(group[:count])}{suffix}: {reason}")
    if len(names) > _MAX_LISTED_REASONS:
        lines.append("  and others")
    return ValueError(
        f"{sum(map(bool, reasons))} of {len(reasons)} images cannot be read:\n"
        + "\n".join(lines)
        + "\nsklt.datasets.check_images(X) returns a mask of the readable rows, and the reasons."
    )
