"""Common mistakes are refused on the first batch, before any update, and without another call of the module."""

from functools import partial

import pytest
import torch
from support import Echo, assert_same_weights, classes, fit, model, network, weights, with_forward
from torch import nn
from torch.nn import functional as F

import fitkit

X, y = classes(12)
YES = (y > 0).float()


@pytest.mark.parametrize("run", [fit, fitkit.Model.evaluate])
@pytest.mark.parametrize(
    ("forward", "loss", "target", "message"),
    [
        (lambda self, x: self.b(x).softmax(1), "cross_entropy", y, "ends in a softmax"),
        (lambda self, x: F.softmax(self.b(x), -1).view(-1, 3).clone(), nn.CrossEntropyLoss(), y, "ends in a softmax"),
        (lambda self, x: self.b(x).sigmoid_(), "cross_entropy", y, "ends in a sigmoid"),
        (lambda self, x: torch.sigmoid(self.b(x)[:, :1]).squeeze(1), "bce_with_logits", YES, "loss='bce'"),
        (lambda self, x: self.b(x).softmax(1)[:, 1], F.binary_cross_entropy_with_logits, YES, "softmax"),
        (lambda self, x: (self.a(x), self.b(x).softmax(1)), ["mse", "cross_entropy"], (X, y), "softmax"),
        (lambda self, x: self.b(x), "nll", y, "gives logits"),
        (lambda self, x: F.dropout(self.b(x) / 2, 0.1, self.training), "nll", y, "gives logits"),
        (lambda self, x: torch.cat([self.b(x), self.a(x)], dim=1), "nll", y, "gives logits"),
        (lambda self, x: self.b(x).sigmoid().clamp(1e-6), partial(F.cross_entropy, label_smoothing=0.1), y, "sigmoid"),
        (lambda self, x: self.b(x.expand(2, -1, -1).transpose(0, 1)).mean(1), "nll", y, "gives logits"),
        (lambda self, x: self.b(x).softmax(1), F.nll_loss, y, "gives probabilities"),
    ],
)
def test_an_output_that_the_loss_cannot_take(forward, loss, target, message, run):
    net, calls = with_forward(forward), []
    net.register_forward_hook(lambda *_: calls.append(1))
    before, fitted = weights(net), model(net, loss=loss)
    for attempt in (1, 2):
        with pytest.raises(ValueError, match=message):
            run(fitted, (X, target))
        assert len(calls) == attempt
    assert_same_weights(net, before, exactly=True)
    run(model(net, loss=loss, outputs="log_probs" if "gives" in message else "logits"), (X, target))


@pytest.mark.parametrize("run", [fit, fitkit.Model.evaluate])
@pytest.mark.parametrize(
    ("forward", "loss"),
    [
        (lambda self, x: self.b(self.a(x).sigmoid()) * 1e-3 + 1 / 3, "cross_entropy"),  # they only look like it
        (lambda self, x: self.b(x) * self.b(x).sigmoid(), "cross_entropy"),
        (lambda self, x: 30 * self.b(x).sigmoid(), "cross_entropy"),
        (lambda self, x: self.b(x).log_softmax(1), "cross_entropy"),
        (lambda self, x: self.b(x).softmax(1).log(), "nll"),
        (lambda self, x: self.b(x) + -self.b(x).logsumexp(1, keepdim=True), "nll"),
        (lambda self, x: self.b(x).softmax(1), lambda out, y: F.nll_loss(out.log(), y)),
    ],
)
def test_right_outputs_pass(forward, loss, run):
    assert run(model(with_forward(forward), loss=loss), (X, y))["loss"]


@pytest.mark.parametrize("as_loader", [False, True])
@pytest.mark.parametrize(
    ("shape", "target", "message"),
    [
        ((12, 3), X[:, :3], "probabilities of the classes"),
        ((12, 3), 255 * F.one_hot(y), "got 255"),
        ((12, 2, 4, 5), 255 * torch.randint(2, (12, 2, 4, 5), dtype=torch.uint8), "got 255"),
        ((12, 2, 4, 5), 255.0 * torch.randint(2, (12, 1, 4, 5)), "ignore_index=255"),
    ],
)
def test_targets_that_are_neither_labels_nor_probabilities(shape, target, message, as_loader):
    data = torch.randn(shape), target
    with pytest.raises(ValueError, match=message):
        fit(model(Echo()), iter([data]) if as_loader else data)


@pytest.mark.parametrize("hold", [lambda layer: [layer], lambda layer: {0: layer}, lambda layer: (layer,)])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"fast": False}])
def test_layers_that_are_registered_nowhere(hold, options):
    inner = with_forward(lambda self, x: self.b(self.layers[0](x)), layers=hold(nn.Linear(5, 5)))
    net = nn.Sequential(inner)
    before = weights(net)
    with pytest.raises(ValueError, match=r"'0.layers'.*ModuleList"):
        fit(model(net, **options), (X, y))
    assert_same_weights(net, before, exactly=True)
    inner.layers[0].requires_grad_(False)
    assert fit(model(net, **options), (X, y)).stop_reason == "completed"


def test_a_list_may_hold_registered_layers_and_unused_ones():
    net = with_forward(lambda self, x: self.order[1](self.order[0](x)), spare=[nn.Linear(5, 5)])
    net.order = [net.a, net.b]
    assert fit(model(net), (X, y)).stop_reason == "completed"


def test_mixed_precision_needs_float32_weights_to_train():
    net = network().bfloat16()
    with pytest.raises(ValueError, match=r"bfloat16.*net.float\(\)"):
        fit(model(net, precision="bf16"), (X, y))
    net[0].requires_grad_(False)
    net[2].float()
    assert fit(model(net, precision="bf16"), (X, y)).stop_reason == "completed"


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("on_test_begin", "on_validation_begin"),
        ("on_batch_end", "on_train_batch_end"),
        ("on_predict_end", "predict runs"),
    ],
)
def test_a_keras_hook_that_is_never_called(hook, message):
    callback = type("FromKeras", (fitkit.Callback,), {hook: lambda self, *arguments: None})()
    with pytest.raises(TypeError, match=f"FromKeras.*{hook}.*{message}"):
        fit(model(), (X, y), callbacks=[callback])
