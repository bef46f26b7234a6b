"""Two real gloo processes on loopback."""

import socket
import subprocess
import sys

import pytest
import torch
import two_ranks
from support import ENVIRONMENT, ROOT, assert_same_weights, model, network, python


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


def test_evaluate_with_a_metric_object_counts_its_own_rows_only(job):
    assert job[2][0]["support"] == 41


def test_data_that_differs_between_ranks_is_refused_on_all(job):
    first, second = (torch.load(job[1] / f"refusals{rank}.pt") for rank in (0, 1))
    expected = ["training dataset.indices", "validation x", *["DistributedSampler"] * 2, "different model or run"]
    assert first == second and all(part in error for part, error in zip(expected, first, strict=True))


def two_machines(folder, *arguments):
    """Two agents with folders of their own, as on machines that share no disk."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    agents = []
    for node in (0, 1):
        (folder / f"node{node}").mkdir(parents=True, exist_ok=True)
        launch = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1"]
        command = [sys.executable, *launch, f"--master-port={port}", ROOT / "tests" / "two_nodes.py", *arguments]
        environment = ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
        agents.append(subprocess.Popen(command, cwd=folder / f"node{node}", env=environment, stderr=subprocess.DEVNULL))
    try:
        return [agent.wait(timeout=120) for agent in agents]
    finally:
        for agent in agents:
            agent.kill()
            agent.wait()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_job_on_two_machines_survives_a_kill_and_a_pre_emption(tmp_path):
    assert two_machines(tmp_path / "whole") == [0, 0]
    folder, saved_at = tmp_path / "broken", []
    for death in (["SIGKILL", "15"], ["SIGTERM", "23"]):
        assert 0 not in two_machines(folder, *death)
        saved_at.append(torch.load(folder / "node0" / "run.pt")["fit"]["position"]["step"])
    assert saved_at == [10, 24] and not list((folder / "node1").iterdir())
    assert two_machines(folder) == [0, 0]
    for node in ("node0", "node1"):
        ends = (torch.load(each / node / "final.pt") for each in (folder, tmp_path / "whole"))
        torch.testing.assert_close(*ends, rtol=0, atol=0)
