"""The choice of a device, with stand-ins for hardware that is not here."""

import pytest
import torch
from support import Echo, model, network
from torch import nn

from fitkit._utils import devices, snapshot
from fitkit.data import dist
from fitkit.objectives.meter import Meter


@pytest.fixture
def pretend(monkeypatch):
    def pretend(gpus=0, current=0, mps=False, **environment):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch, "empty", lambda size, device: Placed(device))
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))

    return pretend


class Placed:
    """Stands for a tensor, and for a module that holds it."""

    def __init__(self, device):
        self.device, self.dtype, self.is_cpu = torch.device(device), torch.float32, device == "cpu"

    def parameters(self):
        return [self]

    def buffers(self):
        return []


@pytest.mark.parametrize(
    ("module_on", "asked", "machine", "expected"),
    [
        ("cpu", "auto", {"gpus": 4, "LOCAL_RANK": 2}, "cuda:2"),
        ("cpu", "cuda", {"gpus": 4, "LOCAL_RANK": 2}, "cuda:2"),
        ("cuda:0", "auto", {"gpus": 4, "LOCAL_RANK": 2}, "cuda:2"),
        ("cuda:0", "auto", {"gpus": 1, "LOCAL_RANK": 2}, "cuda:0"),
        ("cuda:3", "auto", {"gpus": 4, "LOCAL_RANK": 2}, "cuda:3"),
        ("cpu", "cuda", {"gpus": 4, "current": 3, "LOCAL_RANK": 2}, "cuda:3"),
        ("cpu", "cuda:1", {"gpus": 4, "LOCAL_RANK": 2}, "cuda:1"),
        ("cuda:0", "auto", {"gpus": 4, "current": 1}, "cuda:0"),
        ("cpu", "auto", {"mps": True}, "mps:0"),
        ("cpu", "auto", {"mps": True, "WORLD_SIZE": 2}, "cpu"),
    ],
)
def test_each_process_gets_a_device_that_it_can_use(module_on, asked, machine, expected, pretend):
    pretend(**machine)
    assert devices.choose_device(Placed(module_on), asked) == torch.device(expected)


def test_a_float64_buffer_keeps_a_module_off_apples_gpu(pretend):
    net = network()
    net.register_buffer("scale", torch.ones(1, dtype=torch.float64))
    pretend(mps=True)
    assert devices.choose_device(net, "auto").type == "cpu"


@pytest.mark.parametrize(("config", "expected"), [("cuda:nccl", "cuda:1"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_numbers_are_exchanged_where_the_scripts_own_group_can(config, expected, monkeypatch):
    answers = {"is_initialized": True, "get_rank": 1, "get_world_size": 2, "get_backend_config": config}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    assert dist.join_job(torch.device("cuda:1")).device == expected


def test_metrics_of_apples_gpu_are_added_up_on_the_cpu_in_float64():
    objective = model(Echo(), loss="mse", metrics=["r2"]).train_setup.objective
    meter = Meter(objective.metrics, objective.heads, torch.device("mps"))
    pairs = [(torch.tensor([9999.5, 10_000.5] * 50), torch.tensor([9999.0, 10_001] * 50))]
    meter.update(pairs, pairs)
    assert meter.device.type == "cpu" and meter.compute(dist.SINGLE_PROCESS) == {"r2": pytest.approx(0.75)}


def test_a_snapshot_is_written_over_and_a_large_one_leaves_the_device(monkeypatch):
    net = nn.Linear(10, 10)
    first = snapshot.take_snapshot(net)
    nn.init.ones_(net.weight)
    assert snapshot.take_snapshot(net, first)["weight"] is first["weight"] and first["weight"].eq(1).all()
    assert snapshot.take_snapshot(net.to("meta"))["weight"].is_meta
    monkeypatch.setattr(snapshot, "MOST_DEVICE_BYTES", 100)
    with pytest.raises(NotImplementedError, match="copy out of meta"):  # it set out for the CPU
        snapshot.take_snapshot(net)
