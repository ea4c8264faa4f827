"""Other libraries' loaders as sources of batches."""

import grain
import torch
from helpers import CE, assert_same_run, blobs

import jaxnet as jn

X, Y = blobs()
NET = jn.blocks.mlp([8, 3])


def assert_equals_the_arrays(source):
    expected = jn.fit(NET, X, Y, loss=CE, epochs=3, batch_size=32, shuffle=False)
    assert_same_run(jn.fit(NET, source, loss=CE, epochs=3), expected, 1e-5)


def test_a_pytorch_data_loader():
    rows = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    assert_equals_the_arrays(torch.utils.data.DataLoader(rows, batch_size=32))


def test_a_grain_dataset():
    batches = grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(32)
    assert_equals_the_arrays(batches)
    assert_equals_the_arrays(batches.to_iter_dataset())
