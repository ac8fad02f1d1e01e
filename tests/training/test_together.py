"""Runs that take turns, as they do on a GPU, come out as they do alone."""

import pytest
import torch
from helpers import QUICK, quick, same_weights

import ticircuits as tic
from ticircuits import files
from ticircuits.training.jobs import Job
from ticircuits.training.local import take_turns

CPU = torch.device("cpu")


def jobs_in(folder, record=None):
    configs = [tic.preset("icl", **QUICK | {"seed": n, "steps": 6 + 2 * n}) for n in range(3)]
    options = {"device": CPU, "record": record}
    return [Job("icl", c, folder / str(c.seed), options, lambda run: run) for c in configs]


def test_they_take_turns_and_end_as_they_would_alone(tmp_path):
    order = []
    jobs = jobs_in(tmp_path, lambda run: order.append(run.config.seed) or 0)
    runs = take_turns(jobs, CPU)
    assert order == [0, 1, 2] * 3
    assert all(same_weights(runs[n], quick(seed=n, steps=6 + 2 * n)) for n in range(3))


@pytest.mark.parametrize(
    ("error", "times", "succeeds"),
    [(ValueError, 1, False), (torch.OutOfMemoryError, 1, True), (torch.OutOfMemoryError, 2, False)],
)
def test_a_failure_stops_no_other_and_a_run_without_room_goes_again_alone(
    tmp_path, error, times, succeeds
):
    left = [error("no luck")] * times

    def record(run):
        if run.config.seed == 1 and left:
            raise left.pop()
        return 0

    first, second, third = take_turns(jobs_in(tmp_path, record), CPU)
    assert (first.config.seed, third.config.seed) == (0, 2)
    assert same_weights(second, quick(seed=1, steps=8)) if succeeds else "no luck" in str(second)


def test_ctrl_c_frees_every_folder(tmp_path):
    def record(run):
        if run.config.seed == 2:
            raise KeyboardInterrupt
        return 0

    with pytest.raises(KeyboardInterrupt) as kept:  # a notebook keeps the traceback too
        take_turns(jobs_in(tmp_path, record), CPU)
    for seed in range(3):
        with files.locked(tmp_path / str(seed)):
            assert kept.traceback
