"""Freezing parts, loading the weights that fit, and the summary."""

from collections import OrderedDict

import pytest
import torch
from support import assert_same_weights, batches, by_hand, classes, fit, model, network, weights, with_forward
from torch import nn
from torch.nn import functional as F

import fitkit

X, y = classes(24)
DATA = batches(X, y, size=8)


def with_head(outputs=3):
    return nn.Sequential(OrderedDict(body=network(0.5, batch_norm=True, outputs=6), head=nn.Linear(6, outputs)))


def head_by_hand(net, epochs):
    features = [(net.body.eval()(x).detach(), labels) for x, labels in DATA]
    by_hand(net.head, torch.optim.AdamW(net.head.parameters()), features, epochs)
    return net


@pytest.mark.parametrize("in_eval", [False, True])
@pytest.mark.parametrize(
    "freeze", [lambda m: m.freeze("body.*"), lambda m: m.freeze("body"), lambda m: m.freeze().unfreeze("head")]
)
def test_freeze_holds_parameters_statistics_and_dropout(freeze, in_eval):
    fitted = freeze(model(with_head().train(not in_eval), "adamw"))
    fit(fitted, DATA, DATA, 3)
    assert_same_weights(fitted, head_by_hand(with_head(), 3))
    before = weights(fitted.module.body)
    fit(fitted.unfreeze("body.*"), DATA)
    assert not any(value.equal(before[name]) for name, value in weights(fitted.module.body).items())


def test_freeze_holds_a_functional_dropout_too():
    body = with_forward(lambda self, x: F.dropout(self.a(x), 0.9, self.training))
    fitted = model(nn.Sequential(OrderedDict(body=body, head=nn.Linear(5, 3))), lr=0.0).freeze("body.*")
    history = fit(fitted, DATA, DATA)
    assert history["loss"] == pytest.approx(history["val_loss"])


@pytest.mark.parametrize("fast", [True, False])
def test_a_callback_may_unfreeze_and_a_resume_remembers_it(fast):
    def train(*callbacks):
        fitted, norms = model(with_head(), fast=fast).freeze("body.*"), []

        def switch(step):
            norms.append(int(fitted.module.body[1].num_batches_tracked))
            {4: fitted.unfreeze, 10: fitted.freeze}.get(step, str)("body.*")

        fit(fitted, DATA, DATA, 4, [fitkit.LambdaCallback(on_optimizer_step=switch), *callbacks], seed=0)
        assert norms == [0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 6, 6][-len(norms) :] or fitted.stop_training
        return fitted

    train(fitkit.Checkpoint("run.pt"), StopAt(5))
    assert_same_weights(train(fitkit.Checkpoint("run.pt", resume=True)), train(), exactly=True)


class StopAt(fitkit.Callback):
    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, step):
        if step == self.step:
            self.model.fit_state.stop("time_limit")


def test_a_glob_that_matches_nothing_freezes_nothing():
    fitted = model(with_head())
    with pytest.raises(ValueError, match=r"'bdy\.\*' matches nothing"):
        fitted.freeze("head", "bdy.*")
    assert all(parameter.requires_grad for parameter in fitted.module.parameters())


@pytest.mark.parametrize(("frozen", "stays"), [("", True), ("0", False), (None, False)])
def test_a_part_in_eval_mode_stays_there_only_if_it_cannot_train(frozen, stays):
    net, modes = nn.Sequential(nn.Sequential(network(0.5, outputs=5), network(0.5, outputs=5)).eval(), network()), set()
    if frozen is not None:
        net[0].get_submodule(frozen).requires_grad_(False)
    net[0][0][2].register_forward_hook(lambda layer, *_: modes.add(layer.training))
    fit(model(net), DATA, epochs=2)
    assert modes == {not stays} and not net[0].training


@pytest.mark.parametrize("name", ["model.pt", "run.pt", "best.pt"])
def test_load_takes_the_weights_that_fit_and_names_the_others(name, capsys):
    trained = model(with_head())
    fit(trained, DATA, DATA, 1, [fitkit.Checkpoint("run.pt"), fitkit.SaveBest("best.pt")])
    trained.save("model.pt")
    assert_same_weights(model(with_head()).load(name), trained, exactly=True)

    net = with_head(outputs=7).append(nn.Linear(7, 7))
    fresh, fitted = weights(net.head), model(net, "sgd")
    with pytest.raises(ValueError, match=r"head\.weight"):
        fitted.load(name)
    assert not capsys.readouterr().out
    fitted.load(name, strict=False)
    report = capsys.readouterr().out
    assert "head.weight (3x6 there, 7x6 here)" in report and "Not in the file: '2.weight', '2.bias'" in report
    assert_same_weights(net.body, trained.module.body, exactly=True)
    assert_same_weights(net.head, fresh, exactly=True)
    assert fit(fitted, DATA).stop_reason == "completed"
    with pytest.raises(ValueError, match="No weight"):
        model().load(name, strict=False)


def test_summary_shows_output_shapes_and_leaves_no_trace():
    net = with_forward(
        lambda self, x, z: self.lazy(self.rnn(self.norm(self.a(x)) + self.a(z[:1]))[0]),
        norm=nn.BatchNorm1d(5),
        rnn=nn.GRU(5, 4),
        lazy=nn.LazyLinear(2),
    )
    state = torch.get_rng_state()
    summary = fitkit.Model(net, "cpu").summary((X.numpy(), X.double()))
    rows = {line.split()[0]: line for line in str(summary).splitlines()}
    assert "(24, 5); (1, 5)" in rows["a"] and "(24, 4), (1, 4)" in rows["rnn"] and "not called" in rows["b"]
    assert "2x4" in rows["lazy"] and summary.total == sum(parameter.numel() for parameter in net.parameters())
    assert net.training and not net.norm.num_batches_tracked and torch.equal(state, torch.get_rng_state())
    assert not any(layer._forward_hooks for layer in net.modules())
