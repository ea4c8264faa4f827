"""Telling message passing from other indexing, where every axis happens to be as long as the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ops import segment_sum

from jaxnet.core.arrays import spec
from jaxnet.core.lookups import looks_up_rows

N, KEY = 30, jax.random.key(0)
EDGES = np.random.default_rng(0).integers(N, size=(47, 2))
ON_DEVICE, TABLE, OWN = jnp.asarray(EDGES), jnp.ones((N, 4)), np.arange(N)
FIXED = spec({"table": TABLE, "edges": EDGES, "key": KEY})
ROWS = spec(
    {
        "x": np.ones((N, 4)),
        "logits": np.ones((N, N)),
        "edges": np.ones((N, 2), int),
        "near": np.ones((N, 3), np.uint8),
        "y": np.ones(N, int),
    }
)


def passed(nodes, edges, count):
    return segment_sum(nodes[edges[:, 0]], edges[:, 1], count)


def rounds(g):
    return lax.scan(lambda h, _: (h[g["near"]].mean(1) + g["x"], None), jnp.zeros_like(g["x"]), length=2)[0]


LOOKUPS = [
    lambda _, g: passed(g["x"], g["edges"], len(g["x"])),
    lambda _, g: g["x"] + passed(g["x"], g["edges"], N),
    lambda _, g: passed(g["x"], EDGES, N),
    lambda _, g: passed(g["x"], ON_DEVICE, len(g["x"])),
    lambda p, g: passed(g["x"], p["edges"], N),
    lambda p, g: passed(p["table"], g["edges"], N),
    lambda _, g: jax.jit(lambda x: x[EDGES[:, 0]])(g["x"]),
    lambda _, g: g["x"][g["near"]].mean(1),
    lambda _, g: jnp.tanh(g["x"] @ jnp.ones((4, 5))).T[:, g["y"]],
    lambda _, g: jnp.take(g["x"], g["x"][:, 0].astype(int), axis=0),
    lambda _, g: jnp.take_along_axis(g["x"], g["y"][:, None], 0),
    lambda _, g: g["x"][jnp.where(g["y"] > 0, g["y"] - 1, 0).clip(0, N - 1)],
    lambda _, g: g["x"][jnp.concatenate([g["edges"], g["edges"][:, ::-1]]).T[0]],
    lambda _, g: g["x"][g["edges"][jnp.argsort(g["y"]), 0]],
    lambda _, g: g["logits"][g["y"], jnp.arange(len(g["y"]))],
    lambda _, g: jnp.pad(g["x"], ((0, 1), (0, 0)))[g["near"]],
    lambda _, g: segment_sum(g["x"], g["y"], N + 1)[:-1],
    lambda _, g: jnp.bincount(g["y"], length=N),
    lambda _, g: g["x"].at[g["y"]].max(g["x"]),
    lambda _, g: jax.vmap(lambda i: g["x"][i])(g["y"]),
    lambda _, g: lax.map(lambda i: g["x"][i], g["y"]),
    lambda _, g: lax.cond(g["y"][0] > 0, lambda x: x, jax.checkpoint(lambda x: x[g["y"]]), g["x"]),
    lambda _, g: lax.while_loop(lambda x: x.sum() < 9, lambda x: x[g["y"]], g["x"]),
    lambda _, g: rounds(g),
]
OTHERS = [
    lambda p, g: p["table"][g["y"]],
    lambda p, g: jnp.tanh(p["table"])[g["near"]].mean(1) + g["x"],
    lambda _, g: TABLE[g["y"]],
    lambda _, g: jnp.sin(jnp.arange(N))[g["y"]],
    lambda p, g: p["table"].at[g["y"]].add(g["x"]),
    lambda p, g: lax.scan(lambda h, ids: (h + p["table"][ids], None), g["x"], g["near"].T)[0],
    lambda _, g: g["logits"][jnp.arange(len(g["y"])), g["y"]],
    lambda _, g: g["logits"][np.arange(len(g["y"])), g["y"]],
    lambda _, g: g["logits"][OWN, g["y"]],
    lambda _, g: jnp.zeros((N, N)).at[jnp.arange(N), g["y"]].set(1),
    lambda _, g: jnp.take_along_axis(g["logits"], g["y"][:, None], 1),
    lambda _, g: jax.vmap(lambda row, i: row[i])(g["logits"], g["y"]),
    lambda _, g: g["logits"][:, EDGES[:, 0]],
    lambda _, g: segment_sum(g["x"], g["y"], 10),
    lambda p, g: g["x"][jax.random.permutation(p["key"], len(g["x"]))],
    lambda _, g: jax.random.permutation(KEY, g["x"]),
    lambda _, g: g["x"][jnp.argsort(g["y"])],
    lambda _, g: g["x"][g["logits"].argmax(1)],
    lambda _, g: g["x"][np.roll(np.arange(len(g["x"])), 1)],
    lambda _, g: g["x"][::-1] + g["x"][:1] + g["x"][-1][None] + g["x"].at[0].set(0),
    lambda _, g: jnp.roll(g["x"], 1, 0) + jnp.roll(g["x"], g["y"][0], 0),
]


@pytest.mark.parametrize("function", LOOKUPS)
def test_rows_that_are_picked_by_given_numbers_are_looked_up(function):
    assert looks_up_rows(function, FIXED, ROWS)


@pytest.mark.parametrize("function", OTHERS)
def test_other_indexing_looks_up_no_rows(function):
    assert not looks_up_rows(function, FIXED, ROWS)
