"""Pictures from files, and from a folder that holds one folder for each class."""

import sys

import numpy as np
from PIL import Image, ImageOps


def read(path, size, mode="RGB"):
    """The middle of the picture, upright, as a uint8 array of (size, size, channels)."""
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert(mode), (size, size))
    return np.atleast_3d(np.asarray(square))


def read_classes(folder, size, mode="RGB"):
    """(x, y), (x_test, y_test) and the classes' names. A random half of each class is held out."""
    files = [
        path for path in sorted(folder.glob("*/*")) if path.suffix.lower() in Image.registered_extensions()
    ]
    names, y, counts = np.unique(
        [path.parent.name for path in files], return_inverse=True, return_counts=True
    )
    if len(names) < 2 or counts.min() < 2:
        sys.exit(f"{folder} must hold two or more folders, each with two or more pictures of one class.")
    x = np.stack([read(path, size, mode) for path in files])
    order = np.lexsort((np.random.default_rng(0).random(len(y)), y))
    train, test = order[::2], order[1::2]
    return (x[train], y[train]), (x[test], y[test]), names


def nearest_neighbour(x, y, x_test):
    """The baseline: the class of the training picture whose pixels are closest."""
    known, new = (images.reshape(len(images), -1) / np.float32(255) for images in (x, x_test))
    return y[((known**2).sum(axis=1) - 2 * new @ known.T).argmin(axis=1)]
