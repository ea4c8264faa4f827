"""The choices that `make_plan` makes, read from the plan and not from a clock."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import CE, blobs

import jaxnet as jn
from jaxnet.training import sweep
from jaxnet.training.job import read_job
from jaxnet.training.options import read_options
from jaxnet.training.plan import make_plan

X, Y = blobs(50)


def job_of(net, **options):
    return read_job(net, X, Y, 0, read_options(jn.fit.__kwdefaults__ | {"net": net, "loss": CE} | options))


def test_a_job_always_gets_the_same_frozen_plan():
    job = job_of(jn.blocks.mlp([8, 3]), batch_size=16, validation=0.2)
    first, second = make_plan(job), make_plan(job)
    assert vars(first) == vars(second)
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.donate = True


def printing(x):
    jax.debug.print("{}", x[0, 0])
    return x


@pytest.mark.parametrize(
    ("function", "last_width"), [(jax.nn.relu, 16), (lambda x: x - x.mean(), 2), (printing, 2)]
)
def test_a_last_batch_is_padded_only_if_no_function_could_notice(function, last_width):
    plan = make_plan(job_of(jn.Sequential(jn.Function(function), jn.Dense(3)), batch_size=16))
    assert (plan.batches.last_size, plan.batches.last_width) == (2, last_width)


@pytest.mark.parametrize(
    ("cores", "members", "busy"),
    [(16, {"seeds": range(16)}, 16), (4, {"seeds": range(16)}, 4), (4, {"grid": {"width": [2, 3, 4]}}, 3)],
)
def test_a_sweep_keeps_every_core_busy(cores, members, busy, monkeypatch):
    groups = []
    monkeypatch.setattr(sweep, "core_count", lambda: cores)
    monkeypatch.setattr(sweep, "_train", lambda planned, *_: groups.extend(planned))
    net = (lambda width: jn.blocks.mlp([width, 3])) if "grid" in members else jn.blocks.mlp([2, 3])
    jn.fit_many(net, X, Y, loss=CE, **members)
    assert len(groups) == busy
    assert np.all([group.plan.workers == busy for group in groups])
