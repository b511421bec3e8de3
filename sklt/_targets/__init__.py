"""Targets: label validation, class counts, priors and splits. It does not import torch."""

from ._counts import check_counts, compute_training_progress, effective_number, split_head_and_tail
from ._grouping import Grouping, check_groups
from ._labels import (
    DataWarning,
    align_columns,
    check_labels,
    check_labels_match,
    encode_labels,
    find_classes,
)
from ._prior import estimate_prior, resolve_target_prior
from ._split import (
    Folds,
    get_scored_rows,
    make_empty_validation_error,
    make_folds,
    split_folds,
    split_validation,
)
from ._tag_parsing import is_multilabel_target
from ._tags import Tags, compute_nanmean, compute_tag_odds
from ._targets import Labels, Targets, compute_balanced_accuracy, make_indicator_matrix
