"""The members of a sweep go on in another."""

import numpy as np
import optax
import pandas as pd
import pytest
from helpers import CE, assert_close, assert_same_run, blobs

import jaxnet as jn
from jaxnet.training import sweep

X, Y = blobs(60)
OPTIONS = {"loss": CE, "batch_size": 16, "epochs": 2}
slow = pytest.mark.slow


def dropping(dropout):
    return jn.blocks.mlp([6, 3], dropout=dropout)


def descent(rate):
    return optax.sgd(rate, 0.9)


@pytest.fixture
def group_sizes(monkeypatch):
    """The sizes of the latest sweep's groups."""
    sizes, train = [], sweep._train

    def noting(groups, *rest):
        sizes[:] = [len(group.jobs) for group in groups]
        train(groups, *rest)

    monkeypatch.setattr(sweep, "_train", noting)
    return sizes


@slow
@pytest.mark.parametrize("more", [{}, {"steps_per_epoch": 3, "average": 0.9}, {"bootstrap": True}], ids=str)
def test_members_go_on_side_by_side_as_if_they_had_not_stopped(more, group_sizes):
    made = {"optimizer": descent, "grid": {"rate": [0.01, 0.1], "dropout": [0.1, 0.3]}, "seeds": [5, 7]}
    options = OPTIONS | more | {"validation": 0.2, "penalty": jn.losses.L2(0.01), "group_size": 8}
    unbroken = jn.fit_many(dropping, X, Y, **made, **options | {"epochs": 6})
    runs = jn.fit_many(dropping, X, Y, **made, **options)
    for size in 4, 2:
        runs = jn.fit_many(runs.ranked[:size], X, Y, **options)
        assert group_sizes == [size]
    for run in runs:
        (expected,) = [whole for whole in unbroken if whole.settings == run.settings]
        assert_close(run.model.params, expected.model.params, 1e-4)
        assert f"learning_rate={run.settings['rate']}" in run.setup["optimizer"]


@slow
@pytest.mark.parametrize("more", [{}, {"validation": 0.2, "patience": 1}], ids=str)
def test_members_of_a_recipe_keep_their_rates_also_from_files(more, group_sizes, tmp_path):
    options = OPTIONS | more | {"group_size": 2}
    first = jn.fit_many(jn.Dense(3), X, Y, grid={"learning_rate": [1e-5, 0.1]}, **options)
    runs = jn.fit_many(first, X, Y, checkpoint=tmp_path, **options)
    assert group_sizes == [2]
    for index, run in enumerate(first):
        jn.save(tmp_path / str(index), run)
    loaded = jn.fit_many([jn.load_run(tmp_path / name) for name in "01"], X, Y, **options)
    resumed = jn.fit_many(first, X, Y, checkpoint=tmp_path, **options)
    for start, *found in zip(first, runs, loaded, resumed, strict=True):
        for run in found:
            assert_same_run(run, jn.fit(start, X, Y, **OPTIONS | more), 1e-5)


@slow
def test_architectures_and_folds_go_on_with_their_own_rows():
    nets, options = {"line": jn.Dense(3), "deep": dropping(0.0)}, OPTIONS | {"optimizer": descent(0.1)}
    unbroken = jn.fit_many(nets, X, Y, folds=2, **options | {"epochs": 4})
    first = jn.fit_many(nets, X, Y, folds=2, **options)
    runs = jn.fit_many(first[::-1], X, Y, folds=2, **OPTIONS)
    for run, expected in zip(runs[::-1], unbroken, strict=True):
        assert run.settings == expected.settings
        assert np.array_equal(run.validation_rows, expected.validation_rows)
        assert_close(run.model.params, expected.model.params)
    for other in {"folds": 3}, {"validation": 0.2}:
        with pytest.raises(ValueError, match="rows that it has been trained on"):
            jn.fit_many(first, X, Y, **OPTIONS | other)


@slow
def test_each_member_reads_its_own_columns():
    frame, options = pd.DataFrame(X, columns=[*"abcd"]), OPTIONS | {"optimizer": descent(0.1)}
    first = [jn.fit(jn.Dense(3), frame[[*names]], Y, **options) for names in ("ab", "dc")]
    for run, start in zip(jn.fit_many(first, frame, Y, **options), first, strict=True):
        assert_same_run(run, jn.fit(start, frame, Y, **options), 1e-5)


@slow
def test_a_member_at_its_best_keeps_its_optimizers_state_under_patience(tmp_path):
    options = OPTIONS | {"optimizer": optax.adam(0.01), "validation": 0.2, "patience": 5}
    first = jn.fit_many(jn.Dense(3), X, Y, **options)
    (run,), unbroken = (
        jn.fit_many(first, X, Y, **options),
        jn.fit(jn.Dense(3), X, Y, **options | {"epochs": 4}),
    )
    assert_close(run.model.params, unbroken.model.params)
    # What began without that state, as all did in 0.2.0, resumes without it.
    jn.fit(first[0].model, X, Y, checkpoint=tmp_path, **options | {"epochs": 1})
    assert_same_run(
        jn.fit(first[0], X, Y, checkpoint=tmp_path, **options), jn.fit(first[0].model, X, Y, **options)
    )


@slow
def test_whole_passes_follow_epochs_of_steps():
    options = OPTIONS | {"optimizer": descent(0.1)}
    first = jn.fit(jn.Dense(3), X, Y, **options | {"epochs": 1, "steps_per_epoch": 12})
    unbroken = jn.fit(jn.Dense(3), X, Y, **options | {"epochs": 5})
    assert_close(jn.fit(first, X, Y, **options).model.params, unbroken.model.params)


@slow
@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({"validation": 0.2}, {"validation": 0.5}, "rows that it has been trained on"),
        ({}, {"validation": 0.2}, "rows that it has been trained on"),
        ({"bootstrap": True}, {}, "trained with bootstrap=True"),
        ({"freeze": "b"}, {}, "trained with freeze=b"),
        ({"grid": {"learning_rate": [0.1]}}, {"optimizer": jn.Recipe(0.5)}, "differ in 'learning_rate'"),
    ],
)
def test_what_would_spoil_a_member_is_refused(first, then, message):
    runs = jn.fit_many(jn.Dense(3), X, Y, **OPTIONS, **first)
    with pytest.raises(ValueError, match=message):
        jn.fit_many(runs, X, Y, **OPTIONS, **then)


def test_nothing_of_a_member_is_dropped_silently():
    runs = jn.fit_many(jn.Dense(3), X, Y, penalty=jn.losses.L2, grid={"strength": [0.5]}, **OPTIONS)
    with pytest.raises(ValueError, match="trained with penalty=L2"):
        jn.fit_many(runs, X, Y, **OPTIONS)
    with pytest.raises(ValueError, match="leave out seeds and grid"):
        jn.fit_many(runs, X, Y, seeds=[1], **OPTIONS)
    with pytest.raises(TypeError, match="dict of them by name"):
        jn.fit_many([jn.Dense(3)], X, Y, **OPTIONS)
    (run,) = jn.fit_many(runs, X, Y, penalty=jn.losses.L2, **OPTIONS)
    assert_same_run(run, jn.fit(runs[0], X, Y, penalty=jn.losses.L2(0.5), **OPTIONS), 1e-5)
