"""The torch classes under DDP, FSDP1, FSDP2 and ZeroRedundancyOptimizer."""

import sys

import pytest

from support.processes import run

pytest.importorskip("torch")


@pytest.mark.parametrize(
    "jobs",
    [
        "matches_one_process:ddp resumes_to_the_same_bits:ddp under_zero:ddp under_fsdp1",
        "matches_one_process:fsdp matches_one_process:replicas a_grad_scaler_skips_on_both:fsdp",
        "resumes_to_the_same_bits:fsdp sums_span_the_ranks:fsdp",
        "matrices_are_gathered:fsdp eight_bits_resume:fsdp eight_bits_move_between_forms:fsdp",
        "steps_in_the_backward_pass:fsdp steps_in_the_backward_pass:ddp",
    ],
)
def test_two_processes(tmp_path, jobs):
    run(sys.executable, "-m", "support.gloo_jobs", *jobs.split(), cwd=tmp_path)
