"""What the research examples share: their command line, scikit-learn's digits, and a score for samples."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances
from sklearn.model_selection import train_test_split


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def digits(seed):
    """Training and held-out pictures of 64 pixels from 0 to 1, and then their labels."""
    x, y = load_digits(return_X_y=True)
    return train_test_split(np.float32(x / 16), y, test_size=0.25, stratify=y, random_state=seed)


def distance_to(real, samples):
    """From each sample to the nearest real picture and back, so that both poor and missing samples cost."""
    distances = pairwise_distances(real, np.clip(samples, 0, 1))
    return (distances.min(axis=0).mean() + distances.min(axis=1).mean()) / 2


def compare_samples(samples, x, x_test, seed):
    """Print and return the distance to held-out pictures of the samples, and of a fitted Gaussian's."""
    gaussian = np.random.default_rng(seed).multivariate_normal(x.mean(axis=0), np.cov(x.T), len(samples))
    score, baseline, best = (distance_to(x_test, s) for s in (samples, gaussian, x[: len(samples)]))
    print(f"distance to held-out digits {score:.3f}; a Gaussian {baseline:.3f}; training digits {best:.3f}")
    return score, baseline
