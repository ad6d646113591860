"""Real jobs under mpiexec. Their checks are in support/mpi_jobs.py."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from fusestep import optim
from fusestep.optim.distributed.buckets import flat_copy
from support.processes import mpiexec

# Starting the ranks costs more than a short job does, so short jobs share a launch.
SHORT_JOBS = [
    "sixteen_bits",
    "traffic_and_memory",
    "errors_reach_every_rank",
    "one_ranks_mix_up_is_refused_by_all",
    "changing_loops",
    "a_steady_run_still_notices_one_ranks_change",
    "a_rank_without_gradients_at_first",
    "resumes_to_the_same_bits",
    "weights_must_start_equal",
    "loaded_state_is_converted_and_claimed",
]


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "jobs", [["matches_one_optimizer"], SHORT_JOBS], ids=["matches_one_optimizer", "short"]
)
def test_jobs(tmp_path, ranks, jobs):
    mpiexec(ranks, "-m", "support.mpi_jobs", *jobs, cwd=tmp_path)


@pytest.mark.parametrize(
    ("ranks", "jobs"),
    [
        (2, "every_feature_matches_one_optimizer options_must_agree"),
        (3, "every_feature_matches_one_optimizer every_feature_resumes_from_any_call"),
        (2, "eight_bit_state_has_the_bits_of_one_optimizer"),
        (3, "the_other_algorithms_match_one_optimizer"),
    ],
)
def test_features(tmp_path, ranks, jobs):
    mpiexec(ranks, "-m", "support.mpi_features", *jobs.split(), cwd=tmp_path)


def test_with_torch(tmp_path):
    pytest.importorskip("torch")
    jobs = ("autograd_hears_only_of_what_is_written", "bound_gradients_must_be_current")
    mpiexec(2, "-m", "support.mpi_jobs", *jobs, cwd=tmp_path)


def test_a_checkpoint_from_three_ranks_resumes_on_two_and_without_mpi(tmp_path):
    mpiexec(3, "-m", "support.mpi_jobs", "start_and_save", cwd=tmp_path)
    mpiexec(2, "-m", "support.mpi_jobs", "resume", cwd=tmp_path)
    opt = optim.load(tmp_path / "opt.safetensors")
    assert opt.step({"w": np.ones((37, 11)), "late": None}, {"w": np.ones((37, 11))} | {"late": None}).applied
    assert opt.steps == 5


@given(st.integers(0, 60), st.integers(0, 60), st.permutations(range(3)))
def test_a_range_of_elements_in_any_layout(start, stop, axes):
    array, (start, stop) = np.arange(60).reshape(3, 4, 5).transpose(axes), sorted((start, stop))
    np.testing.assert_array_equal(flat_copy(array, start, stop), array.ravel()[start:stop])
