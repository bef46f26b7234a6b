"""What only a GPU can show. The shortcut, precision and resume tests also run there when they can."""

import pytest
import torch
from support import assert_same_weights, classes, fit, model, network
from torch.utils.data import DataLoader

import fitkit
from fitkit.accel import sources
from fitkit.data import arrays

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
X, y = DATA = classes(700)


def on_gpu(net=None, **options):
    return fitkit.Model(network() if net is None else net).compile("adam", "cross_entropy", **options)


@pytest.mark.parametrize("form", ["resident", "streamed", "already there", "loader"])
def test_the_gpu_gives_the_cpus_result(form, monkeypatch):
    data = {"already there": (X.cuda(), y.cuda()), "loader": DataLoader(list(zip(X, y, strict=True)), 16, True)}
    data = data.get(form, (X.double().numpy(), y.numpy()))
    if form == "streamed":
        monkeypatch.setattr(sources, "_room", lambda device: 0)
        monkeypatch.setattr(arrays, "DEVICE_BLOCK_BYTES", 2000)
    options = {"metrics": ["accuracy", "f1", "auroc"], "max_weight_norm": 0.8, "clip_grad_norm": 1.0}
    gpu, cpu = on_gpu(**options), model(**options)
    callbacks = [fitkit.WeightAveraging(), fitkit.WeightNormLogger(), fitkit.EarlyStopping()]
    histories = [fit(each, data, data, 3, callbacks, batch_size=16, seed=0) for each in (gpu, cpu)]
    assert gpu.device.type == "cuda"
    assert_same_weights(gpu, cpu, tolerance=1e-4)
    torch.testing.assert_close(histories[0].history, histories[1].history, rtol=5e-3, atol=5e-3)
    torch.testing.assert_close(gpu.predict(X), cpu.predict(X), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("streamed", [False, True])
def test_small_steps_replay_as_graphs_and_never_wait_for_the_host(streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(sources, "_room", lambda device: 0)
        monkeypatch.setattr(arrays, "DEVICE_BLOCK_BYTES", 2000)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    class Strict(fitkit.Callback):
        """A check against a real call does wait, and none falls between these steps."""

        @fitkit.read_only
        def on_optimizer_step(self, step):
            torch.cuda.set_sync_debug_mode("error" if 60 < step < 350 else "default")

    try:
        fit(
            on_gpu(network(0.2), metrics=["accuracy", "f1"], clip_grad_norm=1.0),
            DATA,
            None,
            1,
            [Strict()],
            batch_size=2,
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) > 340


def test_a_seed_leaves_the_gpus_generator_alone():
    first, second = on_gpu(network(0.5)), on_gpu(network(0.5))
    before = torch.cuda.get_rng_state()
    for each in (first, second):
        fit(each, DATA, DATA, 2, seed=3)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_same_weights(first, second, exactly=True)


def test_a_model_moves_between_devices_through_its_file():
    gpu = on_gpu()
    fit(gpu, DATA)
    gpu.save("model.pt")
    cpu = model().load("model.pt")
    for each in (gpu, cpu):
        fit(each, DATA, seed=0)
    assert_same_weights(gpu, cpu, tolerance=1e-4)


def test_fits_do_not_pile_up_device_memory():
    fitted, used = on_gpu(network(0.2)), []
    for _ in range(6):
        fit(fitted, DATA, DATA, 5)
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[1]
