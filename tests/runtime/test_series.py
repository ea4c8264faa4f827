import numpy as np
import pytest
from helpers import assert_close

from jaxnet.runtime import series
from jaxnet.runtime.series import StepSeries

VALUES = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float32)


@pytest.fixture(autouse=True)
def few_entries(monkeypatch):
    monkeypatch.setattr(series, "MOST_ENTRIES", 10)


def filled(values, cuts=()):
    found = StepSeries(len(values))
    for part in np.split(values, cuts, axis=1):
        found.add({"a": part})
    return found


@pytest.mark.parametrize(("steps", "stride"), [(1, 1), (10, 1), (11, 2), (20, 2), (21, 4), (999, 128)])
def test_each_entry_is_the_mean_of_the_steps_up_to_its_own(steps, stride):
    found = filled(VALUES[:, :steps]).of(1, steps)
    ends = [*range(stride, steps, stride), steps]
    assert found["step"].tolist() == ends
    assert_close(found["a"], [part.mean() for part in np.split(VALUES[1, :steps], ends[:-1])])


@pytest.mark.parametrize("seed", range(5))
def test_no_bit_depends_on_the_chunks_or_on_a_restart(seed):
    cuts = np.unique(np.random.default_rng(seed).integers(1, 1000, size=4**seed))
    first = filled(VALUES[:, : cuts[-1]], cuts[:-1])
    rest = StepSeries.restored([first.of(member, cuts[-1]) for member in (0, 1)], first.unfinished())
    rest.add({"a": VALUES[:, cuts[-1] :]})
    assert_close(rest.of(0, 1000), filled(VALUES).of(0, 1000), 0)


def test_a_member_that_stopped_has_none_of_the_later_steps():
    found = filled(VALUES).of(0, 300)
    assert found["step"].tolist() == [128, 256]


def test_names_may_come_and_go_and_means_leave_nan_out():
    found = StepSeries(1, start=100)
    found.add({"a": np.ones((1, 3))})
    found.add({"b": np.full((1, 10), 2.0)})
    expected = {
        "a": [1, 1, *[np.nan] * 5],
        "b": [np.nan, *[2] * 6],
        "step": [102, 104, 106, 108, 110, 112, 113],
    }
    np.testing.assert_equal(found.of(0, 113), expected)
