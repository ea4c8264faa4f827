"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017), from a folder or from its publisher."""

import argparse
import gzip
import hashlib
import sys
import urllib.request
from pathlib import Path

import numpy as np

PUBLISHER = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FILES = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}


def arguments(description):
    """A command line with the folder that holds the data."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default="out/fashion-mnist",
        help="the four IDX .gz files; fetched if missing",
    )
    return parser


def load(folder):
    """(x, y), (x_test, y_test), with images as uint8 arrays of shape (rows, 28, 28)."""
    x, y, x_test, y_test = (read(Path(folder) / name) for name in FILES)
    return (x, y), (x_test, y_test)


def read(path):
    if not path.exists():
        fetch(path)
    data = gzip.decompress(path.read_bytes())
    axes = data[3]
    return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(
        np.frombuffer(data, ">u4", axes, offset=4)
    )


def fetch(path):
    try:
        with urllib.request.urlopen(PUBLISHER + path.name, timeout=30) as response:
            data = response.read()
    except OSError as error:
        sys.exit(
            f"{path} is missing and could not be fetched ({error}). Name a folder that holds the four files."
        )
    if hashlib.md5(data).hexdigest() != FILES[path.name]:
        sys.exit(f"The download of {path.name} does not match the publisher's checksum.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
