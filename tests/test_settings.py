import pytest
import torch
from support import Interrupt, assert_same_weights, batches, by_hand, classes, fit, model, network
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as lrs

import fitkit
from fitkit import LambdaCallback, Schedule

X, y = DATA = classes()
STEP = [[1.0]], [0.0]


def one_weight(optimizer="sgd", **options):
    """w = b = 1, the data's gradient is zero, and an epoch of STEP is one step."""
    net = nn.Linear(1, 1)
    nn.init.ones_(net.weight), nn.init.ones_(net.bias)
    return model(net, optimizer, lambda output, target: 0 * output.sum(), lr=0.1, **options)


def group_values(fitted, key):
    names = {parameter: name for name, parameter in fitted.module.named_parameters()}
    return {names[p]: group[key] for group in fitted.optimizer.param_groups for p in group["params"]}


@pytest.mark.parametrize(("no_decay", "bias"), [((), 0.95), (("bias", "norm"), 1)])
def test_a_scheduled_decay_lasts_for_one_fit(no_decay, bias):
    fitted, schedule, seen = one_weight(no_decay=no_decay), Schedule(weight_decay={2: 0.5}), []
    note = LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append(fitted.module.weight.item()))
    assert fit(fitted, STEP, epochs=2, callbacks=[schedule, note])["weight_decay"] == [0, 0.5]
    assert seen == pytest.approx([1, 0.95]) and fitted.module.bias.item() == pytest.approx(bias)
    assert fit(fitted, STEP, epochs=2, callbacks=[schedule])["weight_decay"] == [0, 0.5]
    assert fitted.settings["weight_decay"] == 0


@pytest.mark.parametrize(("optimizer", "expected"), [("adamw", 0.999), ("adam", 0.9)])
def test_decay_means_what_it_means_to_the_optimizer(optimizer, expected):
    fitted = one_weight(optimizer, weight_decay=0.01)
    fit(fitted, STEP)
    assert fitted.module.weight.item() == pytest.approx(expected, abs=1e-5)


def test_changing_a_setting_keeps_the_optimizers_state():
    fitted = one_weight("adam")
    fit(fitted, STEP, epochs=2)
    fit(fitted.set(weight_decay={"weight": 0.1}), STEP, epochs=2)
    assert [state["step"] for state in fitted.optimizer.state.values()] == [4, 4]


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
def test_a_schedule_can_reset_the_optimizer(optimizer):
    fitted = one_weight(optimizer)
    fit(
        fitted, STEP, epochs=7, callbacks=[Schedule(reset_optimizer=True, weight_decay=lambda epoch: 0.1 * (epoch > 4))]
    )
    assert fitted.optimizer.state[fitted.module.weight]["step"] == 3


def test_one_number_keeps_the_ratios_even_through_zero():
    net = network()
    groups = [{"params": net[0].parameters(), "lr": 0.001}, {"params": net[2].parameters(), "lr": 0.1}]
    fitted = model(net, optim.SGD(groups))
    for steps in ([0.05], [0, 0.05]):
        for lr in steps:
            fitted.set(lr=lr)
        assert [group["lr"] for group in fitted.optimizer.param_groups] == pytest.approx([0.0005, 0.05])
    assert fitted.settings["lr"] == 0.05


def test_globs_go_by_the_first_match():
    fitted = model(lr={"0.bias": 0.5, "0.*": 0.1, "*": 0.01})
    assert group_values(fitted, "lr") == {"0.weight": 0.1, "0.bias": 0.5, "2.weight": 0.01, "2.bias": 0.01}


def test_the_exemption_covers_every_way_of_setting_decay():
    net = nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 3))
    fitted = model(net, "adamw", no_decay=("bias", "norm", "3.*"))
    for change, expected in [(None, 0.01), (0, 0), (0.3, 0.3), ({"*": 0.2}, 0.2)]:
        if change is not None:
            fitted.set(weight_decay=change)
        decayed = {name: value for name, value in group_values(fitted, "weight_decay").items() if value}
        assert decayed == (dict.fromkeys(["0.weight", "2.weight"], expected) if expected else {})


def test_the_exemption_survives_a_scheduler_and_a_file():
    one_weight().save("model.pt")
    fitted = one_weight(no_decay=["bias"], scheduler="one_cycle").load("model.pt")
    fit(fitted, STEP, epochs=4, callbacks=[Schedule(weight_decay={2: 0.5})])
    assert fitted.module.weight.item() < fitted.module.bias.item() == 1


def test_momentum_is_the_first_beta_of_adam():
    assert model(momentum=0.5).optimizer.param_groups[0]["betas"] == (0.5, 0.999)
    assert model(optimizer="rmsprop", momentum=0.5).optimizer.param_groups[0]["momentum"] == 0.5


def test_dropout_reaches_attention_and_recurrent_layers():
    net = nn.ModuleList([nn.Dropout2d(0.1), nn.MultiheadAttention(4, 1), nn.GRU(2, 2, num_layers=2)])
    model(net, dropout=0.3)
    assert (net[0].p, net[1].dropout, net[2].dropout) == (0.3, 0.3, 0.3)


def test_a_schedule_gives_back_each_layers_own_rate_even_after_an_error():
    net = network(0.2).append(nn.Dropout(0.1))
    with pytest.raises(KeyboardInterrupt):
        fit(model(net), DATA, epochs=3, callbacks=[Schedule(dropout={1: 0.5}), Interrupt(3)])
    assert (net[2].p, net[4].p) == (0.2, 0.1)


def test_set_inside_a_fit_is_permanent_and_logged():
    fitted = model()
    change = LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == 2 and fitted.set(lr=0.5, l1=0.1))
    history = fit(fitted, DATA, epochs=3, callbacks=[change, Schedule(lr={2: 0.01})])
    assert (history["lr"], history["l1"], fitted.settings["lr"]) == ([0.001, 0.01, 0.5], [0, 0, 0.1], 0.5)
    assert "momentum" not in history


def set_after_first_epoch(fitted, **settings):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == 1 and fitted.set(**settings))


@pytest.mark.parametrize(
    ("name", "scheduler", "schedule"),
    [
        ("lr", "one_cycle", None),
        ("lr", fitkit.warmup_cosine(0.1), None),
        ("lr", lambda o: lrs.LambdaLR(o, lambda epoch: 0.5**epoch), None),
        ("lr", lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.ExponentialLR(o, 0.5)], [2]), None),
        ("momentum", lambda o: lrs.CyclicLR(o, 0.01, 0.1), None),
        ("lr", None, Schedule(lr=fitkit.cosine(0.1, 0.01))),
        ("l1", None, Schedule(l1=lambda epoch: epoch / 100)),
    ],
)
def test_set_is_refused_while_a_schedule_would_overwrite_it(name, scheduler, schedule):
    fitted = one_weight(scheduler=scheduler)
    before = dict(fitted.settings)
    with pytest.raises(ValueError, match=rf"set\({name}=0.5\) would not last"):
        fit(fitted, STEP, epochs=4, callbacks=[schedule, set_after_first_epoch(fitted, **{name: 0.5})])
    assert fitted.settings == before
    at_end = LambdaCallback(on_train_end=lambda logs: fitted.set(**{name: 0.5}))
    fit(fitted, STEP, epochs=4, callbacks=[schedule, at_end])
    assert fitted.settings[name] == 0.5


@pytest.mark.parametrize(
    "scheduler",
    [lambda o: lrs.StepLR(o, 1, 0.5), lambda o: lrs.ChainedScheduler([lrs.ExponentialLR(o, 0.5), lrs.StepLR(o, 9)])],
)
def test_a_scheduler_that_scales_the_current_rate_continues_from_a_set(scheduler):
    fitted = one_weight(scheduler=scheduler)
    history = fit(fitted, STEP, epochs=3, callbacks=[set_after_first_epoch(fitted, lr=0.8)])
    assert history["lr"] == [0.1, 0.4, 0.2] and fitted.settings["lr"] == 0.8


def test_a_set_by_glob_leaves_the_scheduled_rate_of_other_parameters_temporary():
    fitted = one_weight({"weight": "sgd", "bias": "sgd"}, scheduler={"weight": "one_cycle"})
    history = fit(fitted, STEP, epochs=4, callbacks=[set_after_first_epoch(fitted, lr={"bias": 0.5})])
    assert history["lr/bias"] == [0.1, 0.5, 0.5, 0.5]
    assert [each.param_groups[0]["lr"] for each in fitted.optimizers.values()] == [0.1, 0.5]


def test_ramps_run_across_the_fit():
    schedule = Schedule(lr=fitkit.linear(0.4, 0), momentum=fitkit.cosine(0, 0.8))
    history = fit(one_weight(), STEP, epochs=5, callbacks=[schedule])
    assert history["lr"] == pytest.approx([0.4, 0.3, 0.2, 0.1, 0])
    assert history["momentum"] == pytest.approx([0, 0.11716, 0.4, 0.68284, 0.8], abs=1e-5)


@pytest.mark.parametrize("name", fitkit.optim.settings.TABLE)
def test_every_setting_works_everywhere(name):
    def build():
        return model(network(0.1), "sgd", **{"lr": 0.1, name: 0.125})

    fitted = build()
    assert fitted.settings[name] == 0.125
    assert fit(fitted, DATA, epochs=3, callbacks=[Schedule(**{name: {2: 0, 3: 0.5}})])[name] == [0.125, 0, 0.5]
    fitted.set(**{name: 0.25}).save("model.pt")
    assert build().load("model.pt").settings[name] == 0.25
    assert fitkit.compare(build, DATA, 0.2, {name: [0.5]}, seeds=2, epochs=1).rows[1]["change"] != 0


def test_l1_smoothing_and_the_cap_match_the_hand_written_loop():
    fitted, net = model(lr=0.05, l1=0.01, label_smoothing=0.2, max_weight_norm=0.6), network()
    history = fit(fitted, DATA, DATA, epochs=3, batch_size=8, shuffle=False)

    def loss(output, target):
        penalty = 0.01 * (net[0].weight.abs().sum() + net[2].weight.abs().sum())
        return F.cross_entropy(output, target, label_smoothing=0.2) + penalty

    def cap():
        for layer in (net[0], net[2]):
            layer.weight.data = layer.weight.data.renorm(2, 0, 0.6)

    losses = by_hand(net, optim.Adam(net.parameters(), 0.05), batches(X, y, size=8), 3, loss, cap)
    assert_same_weights(fitted, net)
    assert history["loss"][-1] + history["penalty"][-1] == pytest.approx(losses[-1], rel=1e-5)
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(net(X), y).item(), rel=1e-5)


def test_the_cap_knows_the_units_of_a_transposed_convolution():
    net = nn.Sequential(nn.Conv1d(2, 6, 3), nn.ConvTranspose1d(6, 2, 3))
    fit(model(net, loss="mse", max_weight_norm=0.1), (torch.randn(4, 2, 9), torch.randn(4, 2, 9)))
    assert net[0].weight.flatten(1).norm(dim=1).tolist() == pytest.approx([0.1] * 6)
    assert net[1].weight.transpose(0, 1).flatten(1).norm(dim=1).tolist() == pytest.approx([0.1] * 2)


def test_binary_smoothing_moves_targets_toward_a_half():
    fitted, target = model(loss="bce_with_logits", label_smoothing=0.2, lr=0.0), F.one_hot(y)
    expected = F.binary_cross_entropy_with_logits(fitted.module(X), 0.1 + 0.8 * target)
    assert fit(fitted, (X, target))["loss"] == [pytest.approx(expected.item())]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"optimizer": optim.SGD(network().parameters())}, ValueError, "not this module's"),
        ({"optimizer": "adamm"}, ValueError, "'adamw'"),
        ({"optimizer": 3}, TypeError, "optimizer must be"),
        ({"optimizer": "adagrad", "momentum": 0.9}, ValueError, "Adagrad has no such option"),
        ({"optimizer": "lbfgs", "accumulate": 2}, ValueError, "evaluates the loss again"),
        ({"loss": "cros_entropy"}, ValueError, "'cross_entropy'"),
        ({"loss": "mse", "label_smoothing": 0.1}, ValueError, "not MSELoss"),
        ({"loss": "mse", "metrics": ["accuracy"]}, ValueError, "regression"),
        ({"outputs": "probs"}, ValueError, "takes logits"),
        ({"metrics": ["acuracy"]}, ValueError, "'accuracy'"),
        ({"metrics": ["f1", "f1"]}, ValueError, "taken"),
        ({"dropout": 0.5}, ValueError, "no dropout layer"),
        ({"rate": 0.1}, TypeError, "lr, momentum"),
        ({"lr": -1}, ValueError, "got -1"),
        ({"lr": "0.1"}, TypeError, "got '0.1'"),
        ({"lr": {"head.*": 0.1}}, ValueError, "matches nothing"),
        ({"no_decay": ["biases"]}, ValueError, "matches nothing"),
        ({"precision": "half"}, ValueError, "'bf16'"),
    ],
)
def test_compile_refuses(options, error, message):
    with pytest.raises(error, match=message):
        model(**options)


def test_a_refused_change_changes_nothing():
    fitted = model()
    with pytest.raises(ValueError, match="momentum"):
        fitted.set(lr=0.5, momentum=2)
    assert fitted.settings["lr"] == 0.001


@pytest.mark.parametrize("settings", [{"lr": 0.1}, {"lr": {0: 0.1}}, {"decay": {1: 0.1}}, {"dropout": {2: 1.5}}, {}])
def test_a_bad_schedule_is_refused_when_it_is_made(settings):
    with pytest.raises((TypeError, ValueError)):
        Schedule(**settings)
