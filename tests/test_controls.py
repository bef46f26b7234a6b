"""Schedulers, accumulation, clipping, precision, class weights, streams and the range test."""

import copy
import itertools

import pytest
import torch
from support import Script, assert_same_weights, batches, by_hand, classes, fit, model, network, weights
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import fitkit
from fitkit import Batch, ReduceLROnPlateau

X, y = DATA = classes()


def test_one_cycle_steps_with_each_batch_and_keeps_momentum():
    fitted, net = model(optimizer="sgd", lr=0.5, momentum=0.7, scheduler="one_cycle"), network()
    groups = copy.deepcopy(fitted.optimizer.state_dict()["param_groups"])
    fit(fitted, DATA, epochs=2, batch_size=10, shuffle=False)
    optimizer = optim.SGD(net.parameters(), 0.5, momentum=0.7)
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10, cycle_momentum=False)
    by_hand(net, optimizer, batches(X, y, size=10), 2, after_step=cycle.step)
    assert_same_weights(fitted, net)
    assert fitted.optimizer.state_dict()["param_groups"] == groups and "step" not in vars(fitted.optimizer)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), [0.8, 0.4, 0.2]),
        (lambda optimizer: (lr_scheduler.StepLR(optimizer, 1, 0.5), "step"), [0.8, 0.2, 0.05]),
        (lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.1, 0.5, 4), [0.1, 0.3, 0.5]),
        (lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0), [0.8, 0.8, 0.4]),
    ],
)
def test_a_torch_scheduler_is_stepped_as_it_needs_in_every_fit(make, expected):
    fitted = model(optimizer="sgd", lr=0.8, scheduler=make)
    for _ in range(2):
        assert fit(fitted, DATA, DATA, 3, [Script([1, 2, 3])])["lr"] == pytest.approx(expected)
    assert (fitted.settings["lr"], fitted.settings["momentum"]) == (0.8, 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [8, 8, 8, 4, 4, 2, 2, 1]),
        ({"min_lr": 0.03}, [8, 8, 8, 4, 4, 3, 3, 3]),
        ({"cooldown": 2}, [8, 8, 8, 4, 4, 4, 2, 2]),
    ],
)
def test_reduce_lr_on_plateau_has_kerass_meaning(options, expected):
    fitted, reducer = model(lr=0.08), ReduceLROnPlateau(factor=0.5, patience=2, **options)
    history = fit(fitted, DATA, DATA, 8, [reducer, Script([1] * 8)])
    assert history["lr"] == pytest.approx([value / 100 for value in expected]) and fitted.settings["lr"] == 0.08


@pytest.mark.parametrize(
    ("scheduler", "callbacks"),
    [
        ("one_cycle", [ReduceLROnPlateau()]),
        (None, [fitkit.Schedule(lr={2: 0.1}), ReduceLROnPlateau()]),
        (None, [fitkit.Schedule(l1={2: 0.1}), fitkit.Schedule(l1={3: 0.2})]),
        (lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.1, 0.5), [fitkit.Schedule(momentum={2: 0.1})]),
    ],
)
def test_two_things_cannot_steer_one_setting(scheduler, callbacks):
    fitted = model(scheduler=scheduler)
    before = copy.deepcopy(fitted.optimizer.state_dict())
    with pytest.raises(ValueError, match="Both"):
        fit(fitted, DATA, DATA, 3, callbacks)
    assert fitted.optimizer.state_dict() == before


def test_a_short_last_window_gets_its_full_gradient():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    fit(model(net, "sgd", "mse", lr=0.1, accumulate=2), ([[1.0]] * 3, [1.0] * 3), batch_size=1)
    assert net.weight.item() == pytest.approx(0.36)


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        ("cross_entropy", Batch(X, y, X[:, 0].abs())),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 4.0, 0.2])), (X, y.where(X[:, 0] > -0.5, -100))),
        (nn.MSELoss(reduction="sum"), (X, X[:, :3])),
    ],
)
def test_accumulated_batches_give_the_gradient_of_one_large_batch(loss, data):
    options = {"optimizer": "sgd", "loss": loss, "lr": 0.05, "l1": 0.01, "clip_grad_norm": 5.0}
    small, large = model(accumulate=3, **options), model(**options)
    first, second = (
        fit(small, data, epochs=2, batch_size=7, seed=0),
        fit(large, data, epochs=2, batch_size=21, seed=0),
    )
    assert_same_weights(small, large)
    assert first["loss"] == pytest.approx(second["loss"])


def test_clipping_logs_the_norm_before_the_clip():
    fitted, net = model(optimizer="sgd", lr=1.0, clip_grad_norm=0.01), network()
    history = fit(fitted, DATA, batch_size="full")
    F.cross_entropy(net(X), y).backward()
    assert history["grad_norm"] == [pytest.approx(nn.utils.clip_grad_norm_(net.parameters(), 0.01).item())]
    optim.SGD(net.parameters(), 1.0).step()
    assert_same_weights(fitted, net)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_matches_autocast_by_hand(precision, dtype, device):
    fitted = fitkit.Model(network(), device)
    fitted.compile("sgd", "cross_entropy", lr=0.1, precision=precision, clip_grad_norm=0.5, metrics=["auroc"])
    fit(fitted, DATA, DATA, epochs=3, batch_size=10, shuffle=False)
    net = network().to(device)
    optimizer, scaler = (optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler(device, enabled=precision == "fp16"))
    for x, target in batches(X.to(device), y.to(device), size=10) * 3:
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = F.cross_entropy(net(x), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(fitted, net)
    assert fitted.predict(X).dtype == torch.float32


@pytest.mark.parametrize("form", [DATA, DataLoader(list(zip(X, y, strict=True)), 8)])
@pytest.mark.parametrize(
    ("class_weight", "table"), [({1: 5}, torch.tensor([1.0, 5, 1])), ("balanced", 50 / 3 / y.bincount())]
)
def test_class_weights_weigh_the_training_loss_only(class_weight, table, form):
    fitted, net = model(), network()
    history = fit(fitted, form, DATA, 2, batch_size=8, shuffle=False, class_weight=class_weight)
    by_hand(net, optim.Adam(net.parameters()), batches(X, y, size=8), 2, nn.CrossEntropyLoss(table))
    assert_same_weights(fitted, net)
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(net(X), y).item())


@pytest.mark.parametrize("stream", [itertools.cycle, list])
def test_steps_per_epoch_carries_on_where_the_last_epoch_stopped(stream):
    fitted, net, data = model(), network(), batches(X, y, size=10)
    assert fit(fitted, stream(data), epochs=5, steps_per_epoch=3).epoch == [1, 2, 3, 4, 5]
    by_hand(net, optim.Adam(net.parameters()), data, 3)
    assert_same_weights(fitted, net)


def test_find_lr_suggests_a_rate_that_works_and_touches_nothing():
    data = classes(400)
    fitted = model(network(0.1, batch_norm=True), lr={"0": 1e-6, "*": 1e-5}, scheduler="one_cycle")
    history = fit(fitted, data)
    before = weights(fitted), copy.deepcopy(fitted.optimizer.state_dict()), torch.get_rng_state()
    search = fitted.find_lr(data)
    after = weights(fitted), fitted.optimizer.state_dict(), torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert fitted.history is history and fitted.epoch == 1
    assert search.plot("lr.png").axes[0].get_xscale() == "log"
    assert fit(fitted.set(lr=search.suggestion), data, epochs=10)["loss"][-1] < history["loss"][0] / 2
