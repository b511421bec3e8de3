"""Figure creation, tick formats and escaping of user text."""

import textwrap
from typing import Any

import numpy as np

from .._utils.optional import import_optional

_MAX_NAME_LENGTH = 200
_FIGURE_GID = "sklt"


def resolve_axes(ax: Any, width: float, height: float) -> Any:
    """Return `ax`, or the axes of a new figure of this size in inches."""
    if ax is not None:
        return ax
    pyplot = import_optional("matplotlib.pyplot")
    return pyplot.subplots(figsize=(width, height), layout="constrained", gid=_FIGURE_GID)[1]


def escape_text(name: Any, width: int = 60) -> str:
    """Return a name wrapped to `width`, which matplotlib will not read as a formula."""
    # A file name can hold undecodable bytes, which matplotlib cannot draw.
    text = " ".join(str(name).encode(errors="replace").decode().split())
    if len(text) > _MAX_NAME_LENGTH:
        # Long names often differ only at their ends.
        text = f"{text[: _MAX_NAME_LENGTH // 2]}…{text[-_MAX_NAME_LENGTH // 2 :]}"
    return textwrap.fill(text, width, break_on_hyphens=False).replace("$", r"\$")


def set_class_ticks(axis: Any, classes: Any, max_ticks: int = 40) -> None:
    """Label an axis with all class names, or with evenly spaced ones."""
    positions = range(0, len(classes), -(-len(classes) // max_ticks))
    # Many ticks leave room for one line each.
    width = 40 if len(positions) <= 12 else 120
    names = [escape_text(classes[index], width) for index in positions]
    longest, style = max(map(len, names)), {}
    if axis.axis_name == "x" and longest * len(names) > 45:
        style = {"rotation": 45 if longest <= 24 else 90, "ha": "right", "rotation_mode": "anchor"}
        style["va"] = "top" if longest <= 24 else "center"
    axis.set_ticks(positions, names, fontsize="small" if len(names) <= 20 else "x-small", **style)


def enlarge_figure(ax: Any, width: float, height: float) -> None:
    """Add inches to a figure that `resolve_axes` created. A user's figure keeps its size."""
    if ax.figure.get_gid() == _FIGURE_GID:
        ax.figure.set_size_inches(ax.figure.get_size_inches() + np.array([width, height]))


def fit_tick_labels(ax: Any) -> None:
    """Enlarge the figure by its tick labels, so that long ones do not shrink the plot."""
    width = max(label.get_window_extent().width for label in ax.get_yticklabels())
    height = max(label.get_window_extent().height for label in ax.get_xticklabels())
    enlarge_figure(ax, *(max(0, pixels / ax.figure.dpi - 0.6) for pixels in (width, height)))


def set_percent_format(axis: Any) -> None:
    axis.set_major_formatter(import_optional("matplotlib.ticker").PercentFormatter(1))


def set_count_format(axis: Any) -> None:
    """Format the ticks of a logarithmic axis as plain numbers."""
    ticker = import_optional("matplotlib.ticker")
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(ticker.NullFormatter())
