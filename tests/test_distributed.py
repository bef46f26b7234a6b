"""Two real gloo processes on loopback."""

import socket

import pytest
import torch
import two_ranks
from support import ROOT, assert_same_weights, model, network, python


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    done = python(*launch, ROOT / "tests" / "two_ranks.py", cwd=folder, check=False)
    assert (folder / "rank1.pt").exists(), done.stderr
    return done, folder, [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


def test_two_ranks_give_one_processs_weights_and_history(job):
    for name, alone in two_ranks.same_as_alone().items():
        shared = job[2][0]["same"][name]
        assert_same_weights(shared["weights"], alone["weights"])
        torch.testing.assert_close(shared["history"], alone["history"], rtol=1e-4, atol=1e-5)


def test_all_ranks_end_with_the_same_model_and_history(job):
    torch.testing.assert_close(*job[2], rtol=0, atol=0)


def test_a_resume_is_exact_and_its_file_loads_into_a_plain_module(job):
    _, folder, (results, _) = job
    torch.testing.assert_close(results["resumed"], results["whole"], rtol=0, atol=0)
    loaded = model(network(0.3, batch_norm=True), "sgd").load(folder / "run.pt")
    assert_same_weights(loaded, results["whole"]["weights"], exactly=True)
    assert (folder / "log.csv").read_text().count("\n") == 4


def test_each_row_counts_once_and_one_rank_can_stop_all(job):
    assert job[2][0]["thirds"] == [1 / 3] and job[2][0]["is_early"]


def test_only_the_first_rank_prints(job):
    assert job[0].stdout.count("Training for 5 epochs on cpu with 2 processes") == 1


def test_an_error_on_one_rank_ends_the_job(job):
    assert job[0].returncode != 0 and "ZeroDivisionError" in job[0].stderr
