"""Synthetic images for tests and benchmarks."""

import numpy as np
from PIL import Image, ImageDraw


def make_labels(counts):
    return np.repeat(np.arange(len(counts)), counts)


def make_patterns(counts=(60, 20, 8), shape=(8, 8, 3), seed=0, noise=40):
    """Return uint8 images: one fixed random pattern for each class, plus noise."""
    y = make_labels(counts)
    templates = np.random.default_rng(99).uniform(60, 195, (len(counts), *shape))
    images = templates[y] + np.random.default_rng(seed).normal(0, noise, (len(y), *shape))
    return images.clip(0, 255).astype(np.uint8), y


def make_arrows(counts, side=16, seed=0):
    """Return arrows that point left, right, up and down: classes that mirror each other."""
    rng, y, images = np.random.default_rng(seed), make_labels(counts), []
    for label in y:
        image = Image.new("L", (side, side))
        x, top = (0.5 + rng.uniform(-0.12, 0.12, 2)) * side
        length = rng.uniform(0.22, 0.35) * side
        canvas, tip = ImageDraw.Draw(image), (x - length, top)
        for end in [
            (x + length, top),
            (x - length / 4, top - length * 0.7),
            (x - length / 4, top + length * 0.7),
        ]:
            canvas.line([tip, end], fill=int(rng.integers(150, 256)), width=1 + side // 24)
        pixels = np.asarray(image)[:, :: 1 - 2 * (label % 2)]
        images.append((pixels.T if label > 1 else pixels) + rng.normal(20, 15, pixels.shape))
    return np.clip(images, 0, 255).astype(np.uint8), y


def make_coloured_shapes(counts, side=32, seed=0):
    """Return discs and squares on grey, whose colour alone is the class."""
    rng, y, images = np.random.default_rng(seed), make_labels(counts), []
    colours = np.array([(200, 40, 40), (200, 120, 40), (40, 170, 60), (50, 60, 200)])
    for label in y:
        image = Image.new("RGB", (side, side), (int(rng.integers(60, 200)),) * 3)
        (x, top), r = rng.uniform(0.3, 0.7, 2) * side, rng.uniform(0.16, 0.28) * side
        draw = getattr(ImageDraw.Draw(image), rng.choice(["ellipse", "rectangle"]))
        colour = tuple((colours[label] + rng.integers(-15, 15, 3)).tolist())
        draw([x - r, top - r, x + r, top + r], fill=colour)
        images.append(np.asarray(image) + rng.normal(0, 8, (side, side, 3)))
    return np.clip(images, 0, 255).astype(np.uint8), y


def make_slanted_arrows(counts, side=16, seed=0):
    """Return arrows whose direction rotates by 12° from each class to the next."""
    rng, y, images = np.random.default_rng(seed), make_labels(counts), []
    for label in y:
        image = Image.new("L", (100, 100))
        canvas = ImageDraw.Draw(image)
        canvas.line([(50, 85), (50, 15), (35, 35), (50, 15), (65, 35)], fill=255, width=7)
        angle, shift = 12 * (label - 1) + rng.uniform(-1, 1), tuple(rng.uniform(-10, 10, 2))
        image = image.rotate(angle, Image.BILINEAR, translate=shift).resize((side, side))
        images.append(np.asarray(image) + rng.normal(20, 8, (side, side)))
    return np.clip(images, 0, 255).astype(np.uint8), y


def create_flat_colour_generator(colours):
    def make_images(counts, seed):
        y = make_labels(counts)
        noise = np.random.default_rng(seed).normal(0, 12, (len(y), 12, 12, 3))
        return (np.array(colours)[y][:, None, None] + noise).astype(np.uint8), y

    return make_images


def make_glyphs(counts, side=96, seed=0):
    """Return rings with a cross, whose class is the slant of three small marks."""
    rng, y, images = np.random.default_rng(seed), make_labels(counts), []
    for label in y:
        image = Image.new("RGB", (side, side), tuple(rng.integers(170, 256, 3).tolist()))
        canvas, colour = ImageDraw.Draw(image), tuple(rng.integers(0, 90, 3).tolist())
        x, top = (0.5 + rng.uniform(-0.12, 0.12, 2)) * side
        r, mark = rng.uniform(0.26, 0.36) * side, side / 28
        canvas.ellipse([x - r, top - r, x + r, top + r], outline=colour, width=2)
        canvas.line([x - r, top, x + r, top], fill=colour, width=2)
        canvas.line([x, top - r, x, top + r], fill=colour, width=2)
        for bit, (dx, dy) in enumerate([(-1, -1), (1, -1), (-1, 1)]):
            cx, cy = x + dx * r * 0.42, top + dy * r * 0.42
            slant = mark if label >> bit & 1 else -mark
            canvas.line([cx - mark, cy - slant, cx + mark, cy + slant], fill=colour, width=2)
        images.append(np.asarray(image) + rng.normal(0, 10, (side, side, 3)))
    return np.clip(images, 0, 255).astype(np.uint8), y


def write_class_directories(directory, X, y, extension=".png"):
    """Save images in class directories, and return their paths in the order of `X`."""
    paths = []
    for index, (image, label) in enumerate(zip(X, y)):
        paths.append(directory / str(label) / f"{index:05}{extension}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(paths[-1])
    return [str(path) for path in paths]


def draw_marker(image, kind, rng, side, columns=None):
    """Draw a red square (1), a chequerboard (2) or a green cross (3), and return its mask.

    Kind 0 draws nothing. `columns` limits its position.
    """
    first, last = columns or (0, image.shape[1])
    top, left = rng.integers(image.shape[0] - side + 1), rng.integers(first, last - side + 1)
    mask, (down, across) = np.zeros(image.shape[:2], bool), np.indices((side, side)) + 0.5
    patch = image[top : top + side, left : left + side]
    if kind == 1:
        patch[:] = (255, 0, 0)
    elif kind == 2:
        patch[:] = 255 * ((down * 4 // side + across * 4 // side) % 2)[..., None]
    elif kind == 3:
        patch[np.minimum(abs(down - side / 2), abs(across - side / 2)) < side / 6] = (0, 255, 0)
    mask[top : top + side, left : left + side] = kind > 0
    return mask


def make_markers(counts, size=(24, 32), side=6, seed=0):
    """Return noise with the marker of each image's class somewhere, and the markers' masks."""
    rng, y = np.random.default_rng(seed), make_labels(counts)
    X = rng.normal(120, 25, (len(y), *size, 3)).clip(0, 255).astype(np.uint8)
    return X, y, np.array([draw_marker(image, kind, rng, side) for image, kind in zip(X, y)])


def make_marker_pairs(n_images, size=(24, 32), side=6, seed=0):
    """Return noise with markers 1 and 2 on opposite sides, and the masks of each."""
    rng, X = np.random.default_rng(seed), make_markers([n_images], size, side, seed)[0]
    halves, masks = [(0, size[1] // 2), (size[1] // 2, size[1])], {1: [], 2: []}
    for index, image in enumerate(X):
        for kind in masks:
            masks[kind].append(draw_marker(image, kind, rng, side, halves[(index + kind) % 2]))
    return X, masks


def compute_pointing_accuracy(masks, maps):
    return np.mean([mask.flat[heat.argmax()] for mask, heat in zip(masks, maps, strict=True)])
