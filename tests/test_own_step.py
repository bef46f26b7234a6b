"""`train_step` and `minimize`, against the plain loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recipes import GAN, REAL, X, critic_loss, gan, generator_loss, players, y
from support import assert_same_weights, batches, fit, model, network, weights
from torch import nn, optim
from torch.nn import functional as F

import fitkit

DATA = batches(X, REAL, size=8)


def gan_by_hand(most=None, dtype=None, l1=0.0, cap=None, rate=lambda step: 0.05):
    net, losses = players(), []
    optimizers = {
        "generator": optim.Adam(net["generator"].parameters()),
        "critic": optim.SGD(net["critic"].parameters()),
    }
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)

    def update(name, loss, step):
        optimizer, matrices = optimizers[name], [net[name][0].weight, net[name][2].weight]
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.zero_grad()
        scaler.scale(loss + l1 * sum(matrix.abs().sum() for matrix in matrices)).backward()
        if most:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net[name].parameters(), most)
        scaler.step(optimizer)
        scaler.update()
        for matrix in matrices if cap else ():
            matrix.data = matrix.data.renorm(2, 0, cap)

    # A train_step runs without autocast's cache, which would sum the critic's two gradients in half precision.
    for step, (noise, real) in enumerate(DATA * 4):
        with torch.autocast("cpu", dtype, dtype is not None, cache_enabled=False):
            fake = net["generator"](noise)
            loss = critic_loss(net, real, fake.detach())
        update("critic", loss, step)
        with torch.autocast("cpu", dtype, dtype is not None, cache_enabled=False):
            losses.append(generator_loss(net, fake))
        update("generator", losses[-1], step)
    return net, torch.stack(losses).float().view(4, 3).mean(1).tolist()


@given(
    most=st.sampled_from([None, 0.1]),
    precision=st.sampled_from([None, "bf16", "fp16"]),
    l1=st.sampled_from([0.0, 0.01]),
    cap=st.sampled_from([None, 0.5]),
    is_scheduled=st.booleans(),
    fast=st.booleans(),
)
def test_a_gan_gets_the_plain_loops_weights(most, precision, l1, cap, is_scheduled, fast):
    fitted = gan(clip_grad_norm=most, precision=precision, l1=l1, max_weight_norm=cap, fast=fast)
    history = fit(fitted, DATA, DATA, 4, [fitkit.Schedule(lr={3: 0.01})] * is_scheduled)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    net, losses = gan_by_hand(most, dtype, l1, cap, lambda step: 0.01 if is_scheduled and step > 5 else 0.05)
    assert_same_weights(fitted, net, tolerance=2e-3 if precision else 2e-5)
    assert history["loss"] == pytest.approx(losses, rel=1e-2 if precision else 1e-5)
    logged = {
        "loss",
        "critic",
        "val_loss",
        "momentum/critic.*",
        "momentum/generator.*",
        *["lr"] * is_scheduled,
        *["penalty"] * bool(l1),
    }
    assert set(history) == logged | ({"grad_norm/critic.*", "grad_norm/generator.*"} if most else set())


def test_a_gan_resumes_exactly_and_stops_early():
    def train(*callbacks):
        fitted = gan(scheduler=fitkit.warmup_cosine(0.2), precision="fp16")
        callbacks = [fitkit.EarlyStopping(patience=2), fitkit.WeightAveraging(), *callbacks]
        history = fit(fitted, (X, REAL), 0.25, 6, callbacks, batch_size=4, seed=0)
        assert fitted.evaluate(fitkit.split((X, REAL), 0.25)[1], batch_size=4)["loss"] == min(history["val_loss"])
        return weights(fitted), history.history

    def die(step):
        if step == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(fitkit.Checkpoint("run.pt", every_steps=1), fitkit.LambdaCallback(on_optimizer_step=die))
    torch.testing.assert_close(train(fitkit.Checkpoint("run.pt", resume=True)), train(), rtol=0, atol=0)


def with_step(train_step, optimizer="adam", **options):
    kind = type("Own", (fitkit.Model,), {"train_step": train_step})
    return kind(network(), "cpu").compile(optimizer, "cross_entropy", **options)


def per_row(self, batch):
    output = self.module(batch.x)
    losses = F.cross_entropy(output, batch.y, reduction="none")
    self.minimize(losses)
    return {"loss": losses, "output": output}


@pytest.mark.parametrize("step", [per_row, lambda self, batch: fitkit.Model.train_step(self, batch)])
@pytest.mark.parametrize("optimizer", ["adam", {"0.*": "sgd", "*": "adam"}])
def test_minimize_without_a_glob_is_the_standard_step(step, optimizer):
    options = {"lr": 0.05, "l1": 0.01, "clip_grad_norm": 0.5, "metrics": ["accuracy"], "scheduler": "one_cycle"}
    runs = with_step(step, optimizer, **options), model(optimizer=optimizer, **options)
    histories = [fit(each, (X, y), 0.25, 3, batch_size=5, seed=0, class_weight={1: 3}).history for each in runs]
    torch.testing.assert_close(*histories, rtol=1e-4, atol=1e-6)
    assert_same_weights(*runs)
    assert runs[0].find_lr((X, y), seed=0).suggestion == pytest.approx(runs[1].find_lr((X, y), seed=0).suggestion)


def test_a_step_may_use_the_optimizer_itself():
    def by_itself(self, batch):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.module(batch.x), batch.y)
        loss.backward()
        self.optimizer.step()
        return loss

    runs = with_step(by_itself), model()
    for each in runs:
        fit(each, (X, y), epochs=3, batch_size=5, seed=0)
    assert_same_weights(*runs)
    with pytest.raises(ValueError, match="skips clip_grad_norm"):
        fit(with_step(by_itself, clip_grad_norm=1), (X, y))


def test_two_losses_may_share_a_graph():
    def twice(self, batch):
        loss = F.cross_entropy(self.module(batch.x), batch.y)
        self.minimize(loss, "0.*", retain_graph=True)
        self.minimize(loss, "*")
        return loss

    runs = with_step(twice, {"0.*": "sgd", "*": "adam"}), model(optimizer={"0.*": "sgd", "*": "adam"})
    for each in runs:
        fit(each, (X, y), epochs=3, batch_size=5, seed=0)
    assert_same_weights(*runs)


def test_a_frozen_player_sits_out():
    fitted = gan().freeze("critic.*")
    fit(fitted, DATA)
    assert_same_weights(fitted.module["critic"], players()["critic"], exactly=True)
    assert not fitted.module["generator"][0].weight.equal(players()["generator"][0].weight)


def loss_of(self, batch):
    return F.cross_entropy(self.module(batch.x), batch.y)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (per_row, {"accumulate": 2}, "cannot be combined with accumulate"),
        (per_row, {"torch_compile": True}, "torch_compile"),
        (per_row, {"optimizer": "lbfgs"}, "train_step"),
        (loss_of, {}, "No update was made: train_step"),
        (lambda self, batch: self.minimize(loss_of(self, batch), "head.*"), {}, r"one of '\*'; got 'head"),
        (lambda self, batch: self.minimize(loss_of(self, batch)), {}, "loss of .* must be a tensor"),
        (lambda self, batch: self.minimize(loss_of(self, batch).detach()), {}, "does not depend"),
        (
            lambda self, batch: self.minimize(self.module[0].bias.sum(), "*"),
            {"optimizer": {"0": "sgd", "*": "sgd"}},
            "of '.'",
        ),
    ],
)
def test_a_step_that_cannot_work_leaves_the_weights_as_they_were(step, options, message):
    made = []
    with pytest.raises((ValueError, TypeError), match=message):
        made.append(with_step(step, **options))
        fit(made[0], (X, y))
    for fitted in made:
        assert_same_weights(fitted, network(), exactly=True)


def test_minimize_belongs_inside_train_step():
    with pytest.raises(ValueError, match="only inside train_step"):
        model().minimize(torch.zeros(()))


def test_validation_without_a_way_to_score_is_refused_before_training():
    kind = type("Unscored", (GAN,), {"compute_loss": fitkit.Model.compute_loss})
    fitted = kind(players(), "cpu").compile({"generator.*": "adam", "critic.*": "sgd"})
    with pytest.raises(ValueError, match="Override compute_loss too"):
        fit(fitted, DATA, DATA)
    assert fitted.history is None and fit(fitted, DATA).stop_reason == "completed"
