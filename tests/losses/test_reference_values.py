"""Values that the methods' original code gives on fixed inputs. Each case names its source."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from sklt import losses, samplers
from sklt._model._head import Head
from sklt._targets._prior import estimate_prior
from sklt.augment import CMO
from sklt.datasets import make_long_tail
from sklt.rebalance import TauNorm

REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())


class Case:
    def __init__(self, reference, params):
        self.counts, self.params = np.array(reference["class_counts"]), dict(params)
        self.logits = torch.tensor(
            self.params.pop("binary_logits", reference["logits"]), dtype=torch.float64
        )
        self.y = torch.tensor(self.params.pop("binary_targets", reference["targets"]))
        self.epochs = {k: self.params.pop(k) for k in ("epoch", "n_epochs") if k in self.params}

    def compute_loss(self, loss):
        return loss.build(self.counts, **self.epochs)(self.logits, self.y).item()

    def compute_weights(self, loss):
        criterion = loss.build(self.counts)
        return criterion.loss.class_weights(criterion.state)

    def compute_mixed_loss(self):
        criterion, share = (
            losses.from_name("weighted").build(self.counts),
            torch.full((8,), self.params["lam"]),
        )
        partners = torch.tensor(self.params["targets_b"])
        return criterion(self.logits, self.y, share=share) + criterion(
            self.logits, partners, share=1 - share
        )

    def compute_drw_loss(self):
        beta = self.params.pop("beta")
        return self.compute_loss(losses.DeferredReweighting(losses.LDAM(**self.params), beta=beta))

    def apply_tau_norm(self):
        self.head = Head(4, 5)
        self.head.anchor += torch.tensor(self.params["head_weight"])
        TauNorm(self.params["tau"]).apply(self)
        return self.head.weight.detach()

    def count_split_classes(self, profile):
        y = np.repeat(np.arange(self.params["n_classes"]), self.params["n_max"])
        return np.bincount(
            make_long_tail(y, y, self.params["imbalance_factor"], profile=profile)[1]
        )


# By the start of a case's name; the first match counts.
COMPUTE = {
    "cross_entropy": lambda c: c.compute_loss(losses.CrossEntropy()),
    "inverse_frequency": lambda c: c.compute_weights(losses.CrossEntropy("balanced")),
    "weighted_cross_entropy_mixed": Case.compute_mixed_loss,
    "weighted": lambda c: c.compute_loss(losses.CrossEntropy("balanced")),
    "binary": lambda c: losses.BinaryCrossEntropy(**c.params).build([5, 3])(c.logits, c.y),
    "focal": lambda c: c.compute_loss(losses.Focal(**c.params)),
    "sigmoid_focal": lambda c: c.compute_loss(losses.SigmoidFocal(**c.params)),
    "class_balanced_weights": lambda c: c.compute_weights(losses.ClassBalanced(**c.params)),
    "class_balanced_softmax": lambda c: c.compute_loss(losses.ClassBalanced(**c.params)),
    "class_balanced_sigmoid": lambda c: c.compute_loss(
        losses.ClassBalanced(base="sigmoid", **c.params)
    ),
    "class_balanced_focal": lambda c: c.compute_loss(
        losses.ClassBalanced(base="focal", **c.params)
    ),
    ("balanced_softmax", "logit_adjusted"): lambda c: c.compute_loss(
        losses.BalancedSoftmax(**c.params)
    ),
    "ldam_margins": lambda c: losses.LDAM(**c.params).build(c.counts).loss.margins_,
    "ldam_drw": Case.compute_drw_loss,
    "ldam": lambda c: c.compute_loss(losses.LDAM(**c.params)),
    "vs": lambda c: c.compute_loss(losses.VectorScaling(**c.params)),
    "label_aware": lambda c: c.compute_loss(losses.LabelAwareSmoothing(**c.params)),
    "sampler_progressive": lambda c: samplers.ProgressiveSampler().class_probabilities(
        c.counts, c.epochs["epoch"] / (c.epochs["n_epochs"] - 1)
    ),
    "sampler_effective": lambda c: samplers.EffectiveNumberSampler(**c.params).class_probabilities(
        c.counts
    ),
    "sampler_cmo": lambda c: CMO().partner_mass(c.counts) / len(c.counts),
    "sampler": lambda c: samplers.PowerSampler(**c.params).class_probabilities(c.counts),
    "tau_norm": Case.apply_tau_norm,
    "em_prior": lambda c: estimate_prior(
        np.array(c.params.pop("posteriors")), c.counts / c.counts.sum(), **c.params
    ),
    "long_tail_counts": lambda c: c.count_split_classes("exponential"),
    "step_counts": lambda c: c.count_split_classes("step"),
    "long_tail_indices": lambda c: make_long_tail(
        np.arange(40), c.params.pop("labels"), **c.params
    )[0],
}


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_value_matches_reference(case):
    compute = next(f for prefix, f in COMPUTE.items() if case["name"].startswith(prefix))
    actual = np.asarray(compute(Case(REFERENCE, case["params"])))
    np.testing.assert_allclose(actual, case["value"], REFERENCE["rtol"], REFERENCE["atol"])


@pytest.mark.parametrize("n_classes", [10, 100])
def test_the_standard_cifar_split(data_directory, n_classes):
    file = np.load(data_directory / f"cifar{n_classes}_lt_train.npz")
    labels = np.repeat(np.arange(100), 500) if n_classes == 100 else file["source_labels"]
    rows, y = make_long_tail(np.arange(50_000), labels)
    np.testing.assert_array_equal(np.bincount(y), np.bincount(file["y"]))
    if n_classes == 10:
        np.testing.assert_array_equal(rows, file["source_index"])
