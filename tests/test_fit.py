"""What a fit promises: modes, random streams, hooks, failures, and no traces."""

import copy
import gc
import pickle
import random

import numpy as np
import pytest
import torch
from support import Interrupt, assert_same_weights, classes, fit, model, network, python, weights, with_forward
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fitkit
from fitkit import LambdaCallback
from fitkit.accel.recorder import Recorder
from fitkit.data.table import Table
from fitkit.engine.step import TrainStep

X, y = DATA = classes()


class Jittered(Dataset):
    def __len__(self):
        return len(y)

    def __getitem__(self, row):
        return X[row] + torch.rand(1) + random.random() + np.random.rand(), y[row]


def generators():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@pytest.mark.parametrize("data", [DATA, Jittered()])
def test_a_seed_fixes_the_fit_and_leaves_the_generators_alone(data):
    first, second, third = (model(network(0.5)) for _ in range(3))
    before = generators()
    fit(first, data, epochs=3, seed=7)
    assert generators() == before
    torch.rand(1), random.random(), np.random.rand()
    fit(second, data, epochs=3, seed=7)
    fit(third, data, epochs=3, seed=8)
    assert_same_weights(first, second, exactly=True)
    assert not torch.equal(first.module[0].weight, third.module[0].weight)


@pytest.mark.parametrize("data", [DATA, Jittered()])
def test_watching_a_fit_does_not_change_it(data):
    def train(metrics=(), **options):
        random.seed(0), np.random.seed(0)
        fitted = model(network(0.5), metrics=metrics)
        peek = LambdaCallback(on_train_batch_end=lambda batch, logs: fitted.predict(DataLoader(Jittered(), 25)))
        fit(
            fitted, data, epochs=3, batch_size=8, callbacks=[peek, fitkit.WeightNormLogger()] * bool(metrics), **options
        )
        return fitted

    watched = train(
        ["f1", lambda output, target: torch.rand(())], val=DataLoader(Jittered(), 9), eval_train=True, verbose=1
    )
    assert_same_weights(watched, train(), exactly=True)


def test_forward_runs_once_for_each_batch():
    net, calls = network(), []
    net.register_forward_hook(lambda layer, inputs, output: calls.append((layer.training, len(output))))
    fit(model(net, metrics=["accuracy"]), DATA, DATA, epochs=2)
    assert calls == [(True, 32), (True, 18), (False, 32), (False, 18)] * 2


def test_one_batch_norm_in_eval_mode_stays_frozen(capsys):
    net = nn.Sequential(network(batch_norm=True), nn.BatchNorm1d(3))
    net[0][1].eval()
    fit(model(net), DATA, DATA, epochs=2, verbose=1)
    assert not net[0][1].running_mean.any() and net[1].running_mean.all()
    assert "stays frozen: '0.1'" in capsys.readouterr().out


def test_a_module_wholly_in_eval_mode_trains_as_usual():
    net = network(batch_norm=True).eval()
    fit(model(net), DATA)
    assert net[1].running_mean.all() and not any(layer.training for layer in net.modules())


def test_dropout_is_active_in_a_backbone_that_came_in_eval_mode():
    net, seen = nn.Sequential(network(0.5).eval(), nn.Linear(3, 3)), []
    net[0][2].register_forward_hook(lambda layer, *_: seen.append(layer.training))
    leaves_eval = LambdaCallback(on_epoch_end=lambda epoch, logs: net.eval())
    fit(model(net), DATA, epochs=2, callbacks=[leaves_eval])
    assert seen == [True] * 4
    assert net.training and not net[0].training


def test_a_failed_fit_leaves_no_trace(capsys, tmp_path):
    fitted, threads, ended = model(network(0.5)), torch.get_num_threads(), []
    fitted.module[2].eval()
    before = [dict(vars(layer)) for layer in fitted.module.modules()]
    failing_end = LambdaCallback(on_train_end=lambda logs: 1 / 0)
    with pytest.raises(ZeroDivisionError), torch.no_grad():
        fit(fitted, DATA, DATA, 3, [Interrupt(3), failing_end, LambdaCallback(on_train_end=ended.append)])
    fit(fitted, DATA, DATA, 3)
    assert ended[0].keys() == {"loss", "val_loss"}
    assert [vars(layer) for layer in fitted.module.modules()] == before
    assert (torch.get_num_threads(), torch.is_grad_enabled()) == (threads, True)
    assert torch.tensor(1e-40).mul(1).item() > 0
    assert capsys.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_what_hooks_log_is_recorded():
    logger = LambdaCallback(
        on_epoch_begin=lambda epoch, logs: logs.update(phase="warm"),
        on_train_batch_end=lambda batch, logs: logs.update(batch=np.float32(batch)),
        on_epoch_end=lambda epoch, logs: epoch == 2 and logs.update(late=torch.tensor(0.5)),
    )
    history = fit(model(), DATA, epochs=3, callbacks=logger)
    assert (history["phase"], history["batch"], history["late"]) == (["warm"] * 3, [1.5] * 3, [None, 0.5, None])


def test_a_batch_hook_can_stop_the_fit():
    fitted = model()
    stop = LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(fitted, "stop_training", batch == 3))
    history = fit(fitted, DATA, DATA, 5, [stop], batch_size=5)
    assert (history.epoch, history.stop_reason) == ([1], "callback")
    assert fitted.optimizer.state_dict()["state"][0]["step"] == 3


@pytest.mark.parametrize("size", [8, "full"])
@pytest.mark.parametrize(("loss", "last"), [("mse", nn.Identity()), ("bce", nn.Sigmoid())])
def test_divergence_raises_and_keeps_finite_weights(size, loss, last):
    fitted, kept = model(network(batch_norm=True).append(last), "sgd", loss, momentum=0.9), []
    data = X, X[:, :3].sigmoid()

    def blow_up(epoch, logs):
        kept.append(weights(fitted))
        fitted.optimizer.param_groups[0]["lr"] = float("inf") if epoch == 3 else 0.01

    with pytest.raises(FloatingPointError, match="epoch 3"):
        fit(fitted, data, data, 5, [LambdaCallback(on_epoch_begin=blow_up)], batch_size=size)
    assert (fitted.history.epoch, fitted.history.stop_reason) == ([1, 2], "diverged")
    assert_same_weights(fitted, kept[-1], exactly=True)
    assert fit(fitted.set(lr=0.01), data).stop_reason == "completed"


def test_a_buffer_of_infinities_is_no_divergence():
    net = network()
    net.register_buffer("mask", torch.tensor([-torch.inf]))
    assert fit(model(net), DATA, epochs=2).stop_reason == "completed"


def test_a_second_fit_continues(capsys):
    twice, once = model(), model()
    first, second = (fit(twice, DATA, epochs=2, shuffle=False, verbose=1) for _ in range(2))
    assert (first + second)["loss"] == fit(once, DATA, epochs=4, shuffle=False)["loss"]
    assert second.epoch == [1, 2] and twice.history is second
    assert capsys.readouterr().out.count("Continuing from 2 earlier epochs") == 1


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_layer_unfrozen_between_fits_trains(optimizer):
    def train(fast):
        net = network()
        net[0].requires_grad_(False)
        fitted = model(net, optimizer, momentum=0.9, lr=0.05, fast=fast)
        fit(fitted, DATA, epochs=3)
        assert torch.equal(net[0].weight, network()[0].weight)
        net[0].requires_grad_(True)
        fit(fitted, DATA, epochs=3)
        return net

    net = train(fast=True)
    assert_same_weights(net, train(fast=False))
    assert not torch.equal(net[0].weight, network()[0].weight)


def test_a_head_replaced_after_compile_is_noticed():
    fitted = model()
    fitted.module[2] = nn.Linear(8, 3)
    with pytest.raises(ValueError, match="Compile again"):
        fit(fitted, DATA)


def test_lazy_layers_train():
    fitted = model(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)), lr=0.05)
    history = fit(fitted, DATA, DATA, 10, [fitkit.EarlyStopping(), fitkit.WeightNormLogger()])
    assert history["loss"][-1] < history["loss"][0] / 2


def test_a_lazy_layer_that_is_never_called_does_no_harm(shortcuts):
    net = with_forward(lambda self, x: self.b(x), a=nn.LazyLinear(4))
    assert fit(model(net), DATA, DATA, 3).stop_reason == "completed" and shortcuts["fused updates"]


def test_a_fitted_model_pickles_and_copies():
    fitted = model(metrics=["accuracy"], scheduler="one_cycle")
    fit(fitted, DATA, DATA, 3)
    twins = [pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted)]
    for each in (fitted, *twins):
        fit(each, DATA, epochs=2, seed=0)
    for twin in twins:
        assert_same_weights(twin, fitted, exactly=True)


def test_weight_norms():
    fitted = model()
    history = fit(
        fitted, DATA, epochs=4, callbacks=[fitkit.WeightNormLogger(["0", "2.bias"], every=2, p=1, grads=True)]
    )
    first, last = fitted.module[0], fitted.module[2]
    expected = {
        "weight_norm": first.weight.abs().sum() + last.weight.abs().sum(),
        "weight_norm/0.weight": first.weight.abs().sum(),
        "weight_norm/2.bias": last.bias.abs().sum(),
        "grad_norm/0.weight": first.weight.grad.abs().sum(),
    }
    for name, value in expected.items():
        assert history[name][2:] == [None, pytest.approx(value.item())]
    assert "weight_norm/2.weight" not in history
    with pytest.raises(ValueError, match="'head' matches nothing"):
        fit(fitted, DATA, callbacks=[fitkit.WeightNormLogger("head")])


def test_a_fit_lets_go_of_its_data_and_buffers_without_the_garbage_collector():
    def held():
        return sum(type(each) in (Table, TrainStep, Recorder) for each in gc.get_objects())

    fitted = model(network(0.2), metrics=["accuracy"])
    gc.collect(), gc.disable()
    try:
        before = held()
        fit(fitted, DATA, DATA, 5, [fitkit.EarlyStopping(), fitkit.Checkpoint("run.pt", resume=True)], verbose=1)
        fitted.evaluate(classes(900)), fitted.predict(classes(900)[0])
        assert held() == before
    finally:
        gc.enable()


def test_a_quiet_fit_imports_nothing_heavy():
    code = """
import sys, torch
before = set(sys.modules)
import fitkit
model = fitkit.Model(torch.nn.Linear(2, 2)).compile("sgd", "cross_entropy", metrics=["accuracy", "f1"])
model.fit(([[0.0, 1.0]], [1]), verbose=0)
print({"matplotlib", "pandas", "torchmetrics", "rich", "sklearn", "joblib"} & (set(sys.modules) - before))
"""
    assert python("-c", code).stdout.strip() == "set()"
