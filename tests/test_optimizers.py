"""Several optimizers, and those of other packages, against the plain loop."""

import copy
import pickle

import pytest
import pytorch_optimizer
import schedulefree
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from recipes import IDS, THREE, Tagged, X, y
from support import (
    Interrupt,
    assert_same_weights,
    batches,
    by_hand,
    classes,
    fit,
    model,
    network,
    weights,
    with_forward,
)
from torch import nn, optim
from torch.nn import functional as F

import fitkit

DATA = batches(X, y, size=8)
needs_muon = pytest.mark.skipif(not hasattr(optim, "Muon"), reason="torch has Muon from 2.9 on")


def three_by_hand(net, size, most=None, dtype=None, rate=lambda step: 0.02):
    rest = [net.hidden.bias, *net.head.parameters()]
    each = optim.SparseAdam([net.table.weight]), optim.RMSprop([net.hidden.weight]), optim.AdamW(rest)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    for step, (ids, labels) in enumerate(batches(IDS, y, size=size) * 3):
        net.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            scaler.scale(F.cross_entropy(net(ids), labels)).backward()
        for optimizer in each:
            scaler.unscale_(optimizer)
            optimizer.param_groups[0]["lr"] = rate(step)
        norm = torch.cat([p.grad.to_dense().flatten() for p in net.parameters()]).norm()
        for parameter in net.parameters() if most else ():
            parameter.grad = parameter.grad * min(1, most / (norm + 1e-6))
        for optimizer in each:
            scaler.step(optimizer)
        scaler.update()
    return net


@given(accumulate=st.sampled_from([1, 2, 4]), most=st.sampled_from([None, 0.1]), fast=st.booleans(), ramp=st.booleans())
def test_each_glob_has_its_optimizer(accumulate, most, fast, ramp):
    fitted = model(Tagged(), THREE, lr=0.02, accumulate=accumulate, clip_grad_norm=most, fast=fast)
    assert {glob: type(each).__name__.lower() for glob, each in fitted.optimizers.items()} == THREE
    callbacks = [fitkit.Schedule(lr={2: 0.01})] * ramp
    fit(fitted, (IDS, y), None, 3, callbacks, batch_size=8 // accumulate, shuffle=False)
    assert_same_weights(fitted, three_by_hand(Tagged(), 8, most, rate=lambda step: 0.01 if ramp and step > 2 else 0.02))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_several_optimizers_in_mixed_precision(precision, dtype):
    fitted = model(Tagged(), THREE, lr=0.02, precision=precision, clip_grad_norm=0.1)
    fit(fitted, (IDS, y), epochs=3, batch_size=8, shuffle=False)
    assert_same_weights(fitted, three_by_hand(Tagged(), 8, 0.1, dtype), tolerance=1e-4)


@needs_muon
@pytest.mark.parametrize("form", ["muon", "class", "function", "instance"])
def test_muon_with_adamw_in_any_form(form):
    net, fitted_net = network(), network()
    forms = {"class": optim.Muon, "function": lambda p: optim.Muon(p), "instance": optim.Muon([fitted_net[0].weight])}
    fitted = model(fitted_net, {"0.weight": forms.get(form, form), "*": "adamw"}, lr=0.02, weight_decay=0.05)
    fit(fitted, DATA, epochs=10)
    first, *rest = net.parameters()
    each = optim.Muon([first], 0.02, weight_decay=0.05), optim.AdamW(rest, 0.02, weight_decay=0.05)
    for x, labels in DATA * 10:
        net.zero_grad()
        F.cross_entropy(net(x), labels).backward()
        each[0].step(), each[1].step()
    assert_same_weights(fitted, net, tolerance=2e-3)  # Muon rounds to bfloat16 inside


def test_a_setting_reaches_every_optimizer_and_history_shows_each_group():
    fitted = model(optimizer={"0.*": "sgd", "*": "adamw"}, momentum=0.8, lr={"0.*": 0.1, "*": 0.01}, no_decay=["bias"])
    sgd, adamw = fitted.optimizers.values()
    assert (sgd.param_groups[0]["momentum"], adamw.param_groups[0]["betas"][0]) == (0.8, 0.8)
    history = fit(fitted, DATA, None, 2, [fitkit.Schedule(lr={2: 0.05}, weight_decay={2: 0.2})])
    assert {name: history[name] for name in history if "/" in name} == {
        "lr/0.*": [0.1, 0.05],
        "lr/*": [0.01, pytest.approx(0.005)],
        "weight_decay/0.*": [0, 0.2],
        "weight_decay/*": [0.01, 0.2],
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr": {"0.*": 0.1, "*": 0.01}, "no_decay": ["bias"], "weight_decay": 0.1}, {"lr/0.*": 0.1, "lr/*": 0.01}),
        ({"lr": {"2": 0.1}}, {"lr/*": 0.001, "lr/2": 0.1}),
        ({"no_decay": ["bias"], "weight_decay": 0.1}, {}),
        (
            {"optimizer": lambda p: optim.SGD([{"params": p[:2], "name": "body"}, {"params": p[2:], "lr": 1}], 0.5)},
            {"lr/body": 0.5, "lr/1": 1},
        ),
    ],
)
def test_groups_of_one_optimizer_are_named_as_the_user_named_them(options, expected):
    row = fit(model(**options), DATA).row(1)
    assert {name: value for name, value in row.items() if name != "loss"} == expected


def test_the_settings_in_force_are_in_the_logs_but_not_in_the_history():
    seen = []
    watch = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append((logs["lr"], logs["momentum"])))
    assert list(fit(model(), DATA, None, 2, [watch, fitkit.Schedule(lr={2: 0.5})])) == ["loss", "lr"]
    assert seen == [(0.001, 0.9), (0.5, 0.9)]
    fitted = model()
    own = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(lr=fitted.optimizer.param_groups[0]["lr"]))
    assert fit(fitted, DATA, callbacks=[own])["lr"] == [0.001]


def die_at(step):
    def hook(reached):
        if reached == step:
            raise KeyboardInterrupt

    return fitkit.LambdaCallback(on_optimizer_step=hook)


@pytest.mark.parametrize("scheduler", [fitkit.warmup_cosine(0.2), {"*": "one_cycle"}])
def test_every_optimizer_and_scheduler_resumes_exactly(scheduler):
    def train(*callbacks, optimizer=THREE):
        fitted = model(Tagged(), optimizer, lr={"table.*": 0.1, "*": 0.02}, scheduler=scheduler, accumulate=2)
        history = fit(fitted, (IDS, y), 0.25, 4, [fitkit.EarlyStopping(), *callbacks], batch_size=3, seed=0)
        return weights(fitted), history.history

    with pytest.raises(KeyboardInterrupt):
        train(fitkit.Checkpoint("run.pt", every_steps=1), die_at(6))
    with pytest.raises(ValueError, match="different model or run"):
        train(fitkit.Checkpoint("run.pt", resume=True), optimizer={"table.*": "sparseadam", "*": "adamw"})
    torch.testing.assert_close(train(fitkit.Checkpoint("run.pt", resume=True)), train(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ({"table.*": "sgd", "head.*": "adam"}, {}, "No optimizer's glob matches 'hidden.weight', 'hidden.bias'"),
        ({"*": "sgd", "head.*": "adam"}, {}, "Put it first"),
        ({"haed.*": "adam", "*": "sgd"}, {}, "matches nothing"),
        ({"head.*": lambda p: optim.SGD(p[:1]), "*": "sgd"}, {}, "'head.bias', which its optimizer does not hold"),
        ({"head.*": "sgd", "*": "adam"}, {}, "sparse gradient of 'table.weight'"),
        ({"head.*": "sgd", "*": "sparseadam"}, {}, "dense gradient of 'hidden.weight'"),
        (THREE, {"l1": 0.1}, "no l1"),
        ({"head.*": "lbfgs", "*": "sgd"}, {}, "another optimizer"),
        (THREE, {"scheduler": {"head.*": "one_cycle"}}, "key of scheduler"),
        pytest.param({"hidden.*": "muon", "*": "sgd"}, {}, "only matrices.*'hidden.bias'", marks=needs_muon),
    ],
)
def test_optimizers_that_do_not_fit_are_refused_before_any_update(optimizer, options, message):
    net = Tagged()
    with pytest.raises(ValueError, match=message):
        fit(model(net, optimizer, **options), (IDS, y))
    assert_same_weights(net, Tagged(), exactly=True)


def test_a_frozen_part_needs_no_optimizer_until_it_is_unfrozen():
    fitted = fitkit.Model(network(), "cpu").freeze("0").compile({"2.*": "adam"}, "cross_entropy")
    fit(fitted, DATA)
    with pytest.raises(ValueError, match=r"'0\.weight'.*Compile again"):
        fit(fitted.unfreeze(), DATA)


class Sharp(optim.SGD):
    """Takes its step with the gradient from a little way uphill, and moves the weights through `.data`."""

    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        moves = [0.05 * parameter.grad.sign() for parameter in parameters]
        for parameter, move in zip(parameters, moves, strict=True):
            parameter.data += move
        closure()
        for parameter, move in zip(parameters, moves, strict=True):
            parameter.data -= move
        super().step()


class OptionallySharp(Sharp):
    def step(self, closure=None):
        assert closure is not None, "a closure is required"
        super().step(closure)


WITH_CLOSURES = {
    "required": lambda p: Sharp(p, 0.1),
    "optional": lambda p: OptionallySharp(p, 0.1),
    "SAM": lambda p: pytorch_optimizer.SAM(p, optim.SGD, lr=0.1, momentum=0.9),
    "LookSAM": lambda p: pytorch_optimizer.LookSAM(p, optim.AdamW, lr=0.01),
    "AliG": lambda p: pytorch_optimizer.AliG(p, max_lr=0.1),
    "schedule-free": lambda p: schedulefree.AdamWScheduleFreeClosure(p, 0.02),
    "Lion": lambda p: pytorch_optimizer.Lion(p, 0.01),
    "Lookahead": lambda p: pytorch_optimizer.Lookahead(optim.Adam(p, 0.01)),
    "SOAP": lambda p: pytorch_optimizer.SOAP(p, 0.01),
    "Prodigy": pytorch_optimizer.Prodigy,
}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("make", WITH_CLOSURES.values(), ids=WITH_CLOSURES)
def test_an_optimizer_gets_the_closure_of_the_plain_loop(make, fast):
    def train(*callbacks):
        fitted = model(network(), make, fast=fast)
        fit(fitted, (X, y), None, 10, callbacks, batch_size=8, shuffle=False)
        return fitted

    net = network()
    optimizer = make(list(net.parameters()))
    for x, labels in DATA * 10:

        @torch.enable_grad()
        def closure(x=x, labels=labels):
            optimizer.zero_grad()
            loss = F.cross_entropy(net(x), labels)
            loss.backward()
            return loss

        closure()
        optimizer.step(closure)
    assert_same_weights(train(), net)
    with pytest.raises(KeyboardInterrupt):
        train(fitkit.Checkpoint("run.pt", every_steps=1), die_at(14))
    assert_same_weights(train(fitkit.Checkpoint("run.pt", resume=True)), net)


def test_a_closure_that_is_called_for_the_loss_alone_costs_no_second_pass():
    net, calls = network(), []
    net.register_forward_hook(lambda *_: calls.append(1))
    fit(model(net, WITH_CLOSURES["Lion"]), DATA)
    assert len(calls) == len(DATA)


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"clip_grad_norm": 1}, {"precision": "fp16"}])
@pytest.mark.parametrize("name", ["required", "optional", "SAM"])
def test_a_second_evaluation_cannot_be_accumulated_clipped_or_scaled(name, options):
    net = network()
    with pytest.raises(ValueError, match="evaluates the loss again"):
        fit(model(net, WITH_CLOSURES[name], **options), DATA)
    assert_same_weights(net, network(), exactly=True)
    assert fit(model(net, WITH_CLOSURES["Lion"], **options), DATA).stop_reason == "completed"


SCHEDULE_FREE = {
    "AdamW": lambda p: schedulefree.AdamWScheduleFree(p, 0.05),
    "wrapper": lambda p: schedulefree.ScheduleFreeWrapper(optim.SGD(p, 0.1)),
    "pytorch_optimizer": lambda p: pytorch_optimizer.ScheduleFreeSGD(p, 0.5),
}


@pytest.mark.parametrize("make", SCHEDULE_FREE.values(), ids=SCHEDULE_FREE)
def test_a_schedule_free_optimizer_is_switched_with_the_module(make):
    net, losses = network(), []
    optimizer = make(list(net.parameters()))
    for _ in range(4):
        optimizer.train()
        by_hand(net, optimizer, DATA, 1)
        optimizer.eval()
        losses.append(F.cross_entropy(net(X), y).item())

    def train(*callbacks):
        fitted = model(network(), make)
        history = fit(fitted, DATA, (X, y), 4, [fitkit.EarlyStopping(), *callbacks])
        assert history["val_loss"] == pytest.approx(losses, rel=1e-5)
        assert_same_weights(fitted, net)

    train(fitkit.SaveBest("best.pt"))
    assert_same_weights(torch.load("best.pt"), net)
    for name, death in [("step.pt", die_at(9)), ("epoch.pt", Interrupt(3))]:
        with pytest.raises(KeyboardInterrupt):
            train(fitkit.Checkpoint(name, every_steps=2), death)
        train(fitkit.Checkpoint(name, resume=True))
    with pytest.raises(ValueError, match="averages the weights itself"):
        train(fitkit.WeightAveraging())


def test_a_schedule_free_model_is_scored_and_saved_in_eval_mode_inside_an_epoch():
    fitted, found = model(optimizer=SCHEDULE_FREE["AdamW"]), []
    look = fitkit.LambdaCallback(
        on_optimizer_step=lambda _: (found.append(fitted.evaluate((X, y))), fitted.save("a.pt"))
    )
    history = fit(fitted, DATA, (X, y), 2, [look, fitkit.Checkpoint("run.pt", every_steps=6)])
    assert found[-1]["loss"] == pytest.approx(history["val_loss"][-1], rel=1e-5)
    assert_same_weights(fitkit.Model(network(), "cpu").load("a.pt"), fitted)


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, 9),
        lambda optimizer: transformers.get_scheduler("linear", optimizer, 2, 9),
        lambda optimizer: transformers.get_wsd_schedule(optimizer, 2, 3, num_training_steps=9),
    ],
)
def test_hugging_faces_schedules_step_with_each_update(make):
    fitted, net = model(optimizer="sgd", lr=0.1, scheduler=make), network()
    fit(fitted, DATA, epochs=3)
    optimizer = optim.SGD(net.parameters(), 0.1)
    by_hand(net, optimizer, DATA, 3, after_step=make(optimizer).step)
    assert_same_weights(fitted, net)


def rates_of(fitted, *arguments, **options):
    rates = []
    note = fitkit.LambdaCallback(on_optimizer_step=lambda step: rates.append(fitted.settings["lr"]))
    fit(fitted, *arguments, callbacks=[note, *options.pop("callbacks", ())], **options)
    return rates


def test_warmup_cosine_spans_the_updates_of_each_fit():
    fitted = model(lr=2.0, scheduler=fitkit.warmup_cosine(0.25), accumulate=2)
    falling = [1 + torch.tensor(torch.pi * step / 6).cos().item() for step in range(6)]
    for _ in range(2):
        assert rates_of(fitted, DATA, epochs=4) == pytest.approx([1, 2, *falling], abs=1e-6)
    assert rates_of(model(scheduler=fitkit.warmup_cosine(0)), (X, y)) == [0.001]
    with pytest.raises(ValueError, match=r"warmup_cosine\(0.25\).*steps_per_epoch"):
        fit(fitted, iter(DATA))


def test_warmup_cosine_is_stretched_when_a_resume_adds_epochs():
    def rates(epochs, *callbacks):
        return rates_of(model(scheduler=fitkit.warmup_cosine(0.1)), DATA, epochs=epochs, callbacks=callbacks)

    rates(2, fitkit.Checkpoint("run.pt"))
    assert rates(4, fitkit.Checkpoint("run.pt", resume=True)) == rates(4)[6:]


def test_rmsprops_momentum_may_rise_from_zero():
    fitted, net = model(optimizer="rmsprop"), network()
    fit(fitted, DATA, None, 2, [fitkit.Schedule(momentum={2: 0.9})])
    optimizer = optim.RMSprop(net.parameters(), momentum=1e-30)
    by_hand(net, optimizer, DATA, 1)
    for state in optimizer.state.values():
        state["momentum_buffer"].zero_()
    optimizer.param_groups[0]["momentum"] = 0.9
    by_hand(net, optimizer, DATA, 1)
    assert_same_weights(fitted, net)


def test_rprops_rate_cannot_change_once_it_has_stepped():
    fitted = model(optimizer="rprop", lr=0.1).set(lr=0.05)
    with pytest.raises(ValueError, match="no effect"):
        fit(fitted, DATA, callbacks=[fitkit.Schedule(lr={2: 0.5})])
    fit(fitted, DATA)
    with pytest.raises(ValueError, match="no effect"):
        fitted.set(lr=0.5)


@pytest.mark.parametrize(
    ("options", "callbacks"),
    [
        ({"scheduler": lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)}, []),
        ({}, [fitkit.Schedule(lr={1: 0, 5: 0.1})]),
    ],
)
def test_a_schedule_that_allowed_no_update_is_an_error(options, callbacks):
    fitted = model(**options)
    with pytest.raises(ValueError, match="No update was made"):
        fit(fitted, DATA, callbacks=callbacks)
    assert fitted.history.stop_reason == "error"
    assert fit(fitted, DATA, None, 5, callbacks).stop_reason == fit(model(lr=0.0), DATA).stop_reason == "completed"


@pytest.mark.parametrize("epochs", [1, 100])
def test_fp16_with_gradients_that_are_never_finite_is_an_error(epochs):
    net = with_forward(lambda self, x: self.b(x) + (0 * self.a.bias[0]).sqrt())
    fitted, before = model(net, precision="fp16"), copy.deepcopy(net)
    with pytest.raises(FloatingPointError, match="fp16"):
        fit(fitted, DATA, epochs=epochs)
    assert fitted.history.stop_reason == "diverged" and len(fitted.history.epoch) < 20
    assert_same_weights(net, before, exactly=True)


def test_the_rate_of_compile_is_the_one_that_an_optimizer_is_built_with():
    net, fitted = network(), model(optimizer=pytorch_optimizer.AdaBound, lr=1e-5)
    fit(fitted, DATA, epochs=20)
    by_hand(net, pytorch_optimizer.AdaBound(net.parameters(), lr=1e-5), DATA, 20)
    assert_same_weights(fitted, net)
    floored = lambda o: transformers.get_polynomial_decay_schedule_with_warmup(o, 0, 3, lr_end=0.002)  # noqa: E731
    assert fit(model(scheduler=floored).set(lr=0.01), DATA, epochs=2)["lr"] == pytest.approx([0.01, 0.002])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("make", [WITH_CLOSURES["Lookahead"], SCHEDULE_FREE["AdamW"]])
def test_an_optimizers_own_copy_of_the_weights_follows_a_load_and_a_reset(make, strict):
    other = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
    torch.save(other.state_dict(), "other.pt")
    fitted = model(optimizer=make)
    fit(fitted, DATA)
    fitted.load("other.pt", strict=strict).set(lr=1e-9)
    fit(fitted, DATA, None, 6, [fitkit.Schedule(lr={3: 2e-9}, reset_optimizer=True)])
    assert_same_weights(fitted, other)


def test_epochs_that_a_resume_adds_must_make_an_update_too():
    def train(epochs):
        fitted = model(scheduler=lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 1, 6))
        fit(fitted, DATA, None, epochs, [fitkit.Checkpoint("run.pt", resume=True)])

    train(2), train(2)
    with pytest.raises(ValueError, match="No update was made"):
        train(4)


@pytest.mark.parametrize("fast", [True, False])
def test_a_hook_may_hand_a_new_layer_to_the_optimizer(fast):
    head, data = nn.Linear(8, 3), classes()

    def swap(net, optimizer):
        net[-1] = copy.deepcopy(head)
        optimizer.add_param_group({"params": net[-1].parameters(), "lr": 0.1})

    fitted = model(network(), "sgd", lr=0.01, fast=fast)
    hook = fitkit.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 2 and swap(fitted.module, fitted.optimizer))
    fit(fitted, data, None, 3, [hook], shuffle=False)
    optimizer = torch.optim.SGD((net := network()).parameters(), 0.01)
    by_hand(net, optimizer, batches(*data, size=32), 1)
    swap(net, optimizer)
    by_hand(net, optimizer, batches(*data, size=32), 2)
    assert_same_weights(fitted, net)
    fit(pickle.loads(pickle.dumps(fitted)), data)
