"""Inspecting a data set and a model: label errors, duplicates, attributions, active learning."""

from ._active_learning import select_for_labeling
from ._audit import audit
from ._duplicates import near_duplicates
from ._heat_maps import heat_maps

__all__ = ["audit", "heat_maps", "near_duplicates", "select_for_labeling"]
