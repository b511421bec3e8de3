import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sklt.augment import TailMix
from sklt.losses import (
    LOSSES,
    OHEM,
    BalancedSoftmax,
    BinaryCrossEntropy,
    ClassBalanced,
    CrossEntropy,
    DeferredReweighting,
    Focal,
    Loss,
    PrototypeContrast,
)

from ..helpers.estimators import (
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
)

ALL = [*(make() for make in LOSSES.values()), Focal(0.5), ClassBalanced(base="focal", gamma=0.5)]
LOGITS, Y = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3


@pytest.mark.parametrize("loss", ALL, ids=str)
@pytest.mark.parametrize("counts", [[90, 9, 1], [5, 5, 5], [90, 0, 4]])
def test_gradients_stay_finite_at_extreme_logits(loss, counts, device):
    logits = (100 * LOGITS.sign()).to(device, torch.bfloat16).requires_grad_()
    criterion = loss.build(counts, epoch=199)
    for _ in range(2):
        value = criterion(logits, Y.to(device), features=logits)
        value.backward()
    assert value.ndim == 0 and value.isfinite() and logits.grad.isfinite().all()


@pytest.mark.parametrize("loss", ALL, ids=str)
def test_loss_is_invariant_to_class_order(loss):
    order, counts = [2, 0, 1], np.array([90, 9, 3])
    shuffled = loss.build(counts[order], epoch=199)(
        LOGITS[:, order], torch.tensor(order).argsort()[Y]
    )
    torch.testing.assert_close(shuffled, loss.build(counts, epoch=199)(LOGITS, Y))


@pytest.mark.parametrize("loss", ALL, ids=str)
def test_mixed_loss_is_linear_in_mixing_coefficient(loss):
    criterion = loss.build([90, 9, 3])
    torch.testing.assert_close(
        criterion(LOGITS, Y, share=torch.tensor([0.3])), 0.3 * criterion(LOGITS, Y)
    )


def test_scalar_loss_excludes_per_image_mixing(train):
    clf = make_tiny_classifier(
        backbone="fastnet", loss=F.cross_entropy, max_epochs=16, batch_size=88
    )
    assert not any(isinstance(step, TailMix) for step in clf.fit(*train).recipe_.augment)
    with pytest.raises(ValueError, match="TailMix.*reduction='none'"):
        clf.set_params(augment=TailMix()).fit(*train)


def test_ohem_averages_the_hardest_rows():
    hardest = F.cross_entropy(LOGITS, Y, reduction="none").topk(3).values.mean()
    torch.testing.assert_close(OHEM(keep=0.3).build([9, 3, 1])(LOGITS, Y), hardest)


def test_deferred_reweighting_starts_at_start_fraction():
    counts = [90, 9, 3]
    criterion = DeferredReweighting("cross_entropy").build(counts, n_epochs=10)
    torch.testing.assert_close(criterion.set_epoch(7)(LOGITS, Y), F.cross_entropy(LOGITS, Y))
    torch.testing.assert_close(
        criterion.set_epoch(8)(LOGITS, Y), ClassBalanced().build(counts)(LOGITS, Y)
    )


def test_prototype_contrast_updates_prototypes():
    criterion, plain = PrototypeContrast().build([4, 4, 4]), F.cross_entropy(LOGITS, Y)
    features = torch.randn(8, 5, generator=torch.Generator().manual_seed(1), requires_grad=True)
    unit = F.normalize(features.detach())
    means = torch.stack([unit[Y == label].mean(0) for label in range(3)])  # noqa: SIM300
    torch.testing.assert_close(criterion(LOGITS, Y, features=features), plain)
    expected = plain + 0.35 * F.cross_entropy(-unit @ F.normalize(means).T / 0.1, Y)
    torch.testing.assert_close(criterion(LOGITS, Y, features=-features), expected)
    bank = criterion.state.memory["prototypes"]
    torch.testing.assert_close(bank, F.normalize(0.9 * F.normalize(means) - 0.1 * means))
    assert not bank.requires_grad
    torch.testing.assert_close(criterion(LOGITS, Y, features=features, share=torch.ones(8)), plain)


def test_pos_weight_is_negatives_over_positives():
    y = (Y > 1).float()
    expected = F.binary_cross_entropy_with_logits(
        LOGITS[:, 1] - LOGITS[:, 0], y, pos_weight=torch.tensor(4.0)
    )
    torch.testing.assert_close(BinaryCrossEntropy().build([80, 20])(LOGITS[:, :2], y), expected)


def test_explicit_class_weights_are_not_adjusted(train):
    X, names = train[0], np.array(["c", "b", "a"])[train[1]]
    clf = make_linear_classifier(
        loss=CrossEntropy({"a": 2, "b": 1, "c": 1}), sampler="balanced"
    ).fit(X, names)
    np.testing.assert_allclose(clf.prior_, [0.5, 0.25, 0.25])


@pytest.mark.parametrize(
    ("loss", "power"),
    [
        ("cross_entropy", 1),
        ("focal", 1),
        ("weighted", 0),
        ("bce", 0),
        ("vs", 0),
        (BalancedSoftmax(0.5), 0.5),
        (OHEM("weighted"), 0),
    ],
)
def test_each_loss_declares_its_prior(train, loss, power):
    expected = np.array([60, 20, 8]) ** power
    np.testing.assert_allclose(
        make_linear_classifier(loss=loss).fit(*train).prior_, expected / expected.sum()
    )


def test_capability_flags_follow_overridden_methods():
    class Renamed(BalancedSoftmax):
        pass

    class Doubled(BalancedSoftmax):
        def per_sample(self, logits, y):
            return 2 * super().per_sample(logits, y)

    assert all(loss.supports_head_refit and loss.supports_cuda_graphs for loss in [*ALL, Renamed()])
    for loss in (Doubled(), OHEM(Doubled())):
        assert loss.supports_head_refit and not loss.supports_cuda_graphs
    wrapped = OHEM(torch.nn.CrossEntropyLoss(reduction="none"))
    assert not wrapped.supports_head_refit and not wrapped.supports_cuda_graphs


def test_custom_loss_matches_built_in_loss(train):
    class Adjusted(Loss):
        def prepare(self, state):
            self.offsets_ = state.tensor(np.log(state.prior))

        def per_sample(self, logits, y):
            assert self.state_.features.shape == (len(y), 192) and 0 <= self.state_.progress <= 1
            return F.cross_entropy(logits + self.offsets_, y, reduction="none")

        def learned_prior(self, state):
            return np.ones(len(state.counts))

    own, built_in = (
        make_linear_classifier(loss=loss, target_prior="train").fit(*train)
        for loss in (Adjusted(), "auto")
    )
    assert have_same_probabilities(own, built_in, train[0], 1e-6)
