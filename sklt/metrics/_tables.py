"""Tables of text cells, formatted for a terminal or a notebook."""

import html
from typing import Any

import numpy as np

type Table = list[list[str]]


def make_table(columns: dict[str, Any]) -> Table:
    """Return a header and rows of text, from an iterable of cells for each title."""
    return [list(columns), *(list(map(str, row)) for row in zip(*columns.values()))]


def make_class_table(per_class: dict[str, Any], title: str, columns: dict[str, Any]) -> Table:
    keys = {title: "class", "train": "train_count", "test": "test_count"}
    return make_table({name: per_class[key] for name, key in keys.items()} | columns)


def format_percent(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:.1%}"


def format_interval(low: float = np.nan, high: float = np.nan) -> str:
    return "" if np.isnan(low) else f"{100 * low:.1f} to {100 * high:.1f}"


def format_text_table(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in table)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def format_html_table(table: Table) -> str:
    def format_row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(format_row(cells, "td") for cells in table[1:])
    return f"<table><thead>{format_row(table[0], 'th')}</thead><tbody>{body}</tbody></table>"
