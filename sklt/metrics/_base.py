"""The base class of the reports: output as text, as notebook tables and as an HTML page."""

import html
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._utils.atomic import write_file_atomically
from ._mistakes import Mistake
from ._page import render_page
from ._tables import Table, format_html_table, format_text_table

_MAX_REPR_CLASSES = 30


@dataclass(repr=False, kw_only=True)
class BaseReport:
    """A table of overall figures, one with a row for each class, and a note."""

    confusion: Any = None
    mistakes: list[Mistake] = field(default_factory=list)
    is_grouped: bool = False
    y_pred: Any = None
    y_proba: Any = None
    unscored_rows: list[int] = field(default_factory=list)

    def _make_tables(self) -> tuple[Table, Table]:
        raise NotImplementedError

    def _make_note(self) -> str:
        raise NotImplementedError

    def _truncate_tables(self, max_classes: int | None) -> tuple[Table, Table]:
        overall, classes = self._make_tables()
        if max_classes and len(classes) - 1 > max_classes:
            ellipsis = [f"({len(classes) - 1 - max_classes} more)"] + [""] * (len(classes[0]) - 1)
            n_first = max_classes // 3
            classes[1 + n_first : n_first - max_classes] = [ellipsis]
        return overall, classes

    def to_text(self, max_classes: int | None = None) -> str:
        """Return the report as text; by default with every class."""
        tables = map(format_text_table, self._truncate_tables(max_classes))
        return "\n\n".join([*tables, self._make_note()])

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML file, with no script and no network use.

        It has the summary, each class's recall with its interval, the confusion matrix and,
        if the report has images, thumbnails of the worst mistakes with their file names.

        Parameters
        ----------
        path : str or path
            The file to write or replace.
        """
        # A file name can hold undecodable bytes.
        write_file_atomically(Path(path).expanduser(), render_page(self).encode(errors="replace"))

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return self.to_text(_MAX_REPR_CLASSES)

    def _repr_html_(self) -> str:
        tables = "".join(map(format_html_table, self._truncate_tables(_MAX_REPR_CLASSES)))
        note = html.escape(self._make_note())
        # These classes stop notebooks from reading dollar signs in names as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}<p>{note}</p></div>'
