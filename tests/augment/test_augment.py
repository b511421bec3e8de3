import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

from sklt import augment
from sklt.augment import (
    CMO,
    Augmentation,
    ColorJitter,
    CutMix,
    Dihedral,
    Mixup,
    RandomCrop,
    Rotate90,
    Step,
    TailMix,
    TrivialAugment,
)

from ..helpers.estimators import (
    BatchRecorder,
    FailOnTrainBegin,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
)

STEPS = [
    cls() for cls in vars(augment).values() if isinstance(cls, type) and Step in cls.__mro__[1:]
] + [ColorJitter(0, 0, 0, hue=0.5), RandomCrop(20, "zeros")]


def make_identical_images(n=200, shape=(3, 12, 12)):
    return torch.rand(1, *shape, generator=torch.Generator().manual_seed(0)).repeat(n, 1, 1, 1)


def get_distinct_images(images):
    return {image.numpy().tobytes() for image in images}


@pytest.mark.parametrize("step", STEPS, ids=str)
@pytest.mark.parametrize("shape", [(3, 12, 12), (3, 7, 10)])
def test_step_randomizes_each_image_independently(step, shape, device):
    images = make_identical_images(shape=shape).to(device)
    result = step(images, np.random.default_rng(0))
    assert (result.shape, result.dtype, result.device) == (
        images.shape,
        images.dtype,
        images.device,
    )
    assert result.min() >= 0 and result.max() <= 1 + 1e-5
    assert len(get_distinct_images(result.cpu())) > 1
    assert torch.equal(result, step(images, np.random.default_rng(0)))
    assert torch.equal(images.cpu(), make_identical_images(shape=shape))


@pytest.mark.parametrize("step", STEPS, ids=str)
@pytest.mark.parametrize("channels", [1, 13])
def test_step_accepts_any_channel_count(step, channels):
    assert step(make_identical_images(4, (channels, 6, 6))).shape == (4, channels, 6, 6)


def test_rotations_and_flips_are_exact():
    images = make_identical_images()
    rotations = [images[0].rot90(k, (1, 2)) for k in range(4)]
    assert get_distinct_images(Rotate90()(images)) == get_distinct_images(rotations)
    assert get_distinct_images(Dihedral()(images)) == get_distinct_images(
        rotations + [rotation.flip(2) for rotation in rotations]
    )


@pytest.mark.parametrize(("mode", "padding_mode"), [("zeros", "constant"), ("reflect", "reflect")])
def test_random_crop_matches_crops_of_padded_image(mode, padding_mode):
    images = make_identical_images(600)
    padded = torch.nn.functional.pad(images[0], (2, 2, 2, 2), padding_mode)
    crops = [padded[:, top : top + 12, left : left + 12] for top in range(5) for left in range(5)]
    assert get_distinct_images(
        RandomCrop(2, mode)(images, np.random.default_rng(0))
    ) == get_distinct_images(crops)


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_trivial_augment_changes_fraction_p_of_images(p):
    images = make_identical_images(1000) / 2 + 0.49
    changed = (TrivialAugment(p)(images, np.random.default_rng(0)) != images).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(p, abs=0.04)


def test_trivial_augment_applies_one_operation_per_image():
    images = torch.zeros(600, 3, 21, 41)
    images[:, :, 9:12, 26:29] = torch.tensor([0.5, 0.3, 0.1])[:, None, None]
    results = TrivialAugment(1)(images, np.random.default_rng(0))
    rows, columns = np.unravel_index(results.sum(1).flatten(1).argmax(1).numpy(), (21, 41))
    moved = (abs(rows - 10) > 1) | (abs(columns - 27) > 1)
    colours = results.sum((2, 3))[moved]
    assert 0.1 < moved.mean() < 5 / 13
    torch.testing.assert_close(
        colours / colours[:, 2:], torch.tensor([5.0, 3, 1]).expand_as(colours)
    )


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 1, 9), (2, 5, 5)])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_trivial_augment_accepts_constant_and_one_pixel_images(shape, value):
    results = TrivialAugment(1)(torch.full((200, *shape), value), np.random.default_rng(0))
    assert results.min() >= 0 and results.max() <= 1 + 1e-5


@pytest.mark.parametrize("mixer", [Mixup(), CutMix(), CMO(), TailMix()], ids=str)
def test_label_weight_equals_pixel_fraction(mixer):
    black, rng, weights = torch.zeros(16, 3, 9, 12), np.random.default_rng(0), []
    for _ in range(300):
        mixed, weight = mixer.mix(black, black + 1, rng)
        torch.testing.assert_close(mixed.mean((1, 2, 3)), weight.expand(16))
        weights.append(weight)
    assert not black.any()
    assert torch.cat(weights).mean() == pytest.approx(mixer.mean_share(9, 12), abs=0.04)


def test_cmo_draws_balanced_partners_and_updates_prior():
    y = np.repeat([0, 1], [380, 20])
    # With noise, since duplicates would count as one sample.
    noise = np.random.default_rng(0).uniform(0, 0.02, (400, 8, 8))
    X, recorder = abs(y[:, None, None] - noise), BatchRecorder()
    clf = make_linear_classifier(
        augment=CMO(p=1.0), loss="cross_entropy", max_epochs=20, callbacks=[recorder]
    ).fit(X, y)
    rare_pixels = np.mean([images.mean() for images, _ in recorder.train_])
    assert rare_pixels > 0.15
    assert clf.prior_[1] == pytest.approx(rare_pixels, abs=0.02)
    assert [CMO().chance(epoch, 200) for epoch in (3, 4, 195, 196)] == [0, 0.5, 0.5, 0]


def test_torchvision_transforms_apply_per_image():
    X, recorder = (make_identical_images(64) * 255).byte(), BatchRecorder()
    steps = v2.Compose([v2.RandomCrop(12, padding=2), v2.RandomHorizontalFlip()])
    make_linear_classifier(augment=steps, max_epochs=1, batch_size=64, callbacks=[recorder]).fit(
        X, np.arange(64) % 2
    )
    assert len(recorder.seen(recorder.train_)) > 20


@pytest.mark.filterwarnings("ignore:The transform")
@pytest.mark.parametrize("name", ["Normalize", "ToTensor"])
def test_normalize_in_augment_raises(train, name):
    step = v2.Normalize([0.5], [0.5]) if name == "Normalize" else v2.ToTensor()
    with pytest.raises(ValueError, match=f"Remove {name}"):
        make_linear_classifier(
            augment=v2.Compose([v2.RandomApply([step])]), callbacks=[FailOnTrainBegin()]
        ).fit(*train)


def test_step_that_changes_shape_raises(train):
    with pytest.raises(ValueError, match="image_size"):
        make_linear_classifier(augment=v2.CenterCrop(4)).fit(*train)


def test_only_auto_augment_adds_flipped_view(train):
    mirrored = train[0][:, :, ::-1]
    automatic, plain = (
        make_tiny_classifier(augment=value, max_epochs=1).fit(*train) for value in ("auto", None)
    )
    symmetric, antisymmetric = np.split(automatic.embed(train[0]), 2, axis=1)
    np.testing.assert_allclose(
        automatic.embed(mirrored), np.hstack([symmetric, -antisymmetric]), atol=1e-2
    )
    assert plain.embed(mirrored).shape == symmetric.shape
    assert have_same_probabilities(
        plain,
        make_tiny_classifier(augment=lambda images: images, max_epochs=1).fit(*train),
        mirrored,
    )


@pytest.mark.parametrize("name", ["RandAugment", "AutoAugment", "TrivialAugmentWide", "AugMix"])
def test_torchvision_v1_policies_accept_floats(name):
    images = torch.randint(256, (24, 3, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
    policy = getattr(transforms, name)()
    augmentation = Augmentation(transforms.Compose([policy, lambda image: image * 0.5]))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = torch.stack([policy(image) for image in images]) / 255 * 0.5
        torch.manual_seed(0)
        result = augmentation(images / 255, 24, None, np.random.default_rng(0))[0]
    torch.testing.assert_close(result, expected)
    assert policy(images[0]).dtype == torch.uint8
