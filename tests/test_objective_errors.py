"""The errors that losses and metrics raise, through the public interface."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from support import Echo, assert_same_weights, classes, fit, model, network, weights, with_forward
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy

import fitkit

X, y = classes()


def root_of_weight():
    """A classifier whose outputs are NaN once its one weight, which stays finite, is negative."""
    net = with_forward(lambda self, x: (x[:, :1] * self.scale.sqrt()).sigmoid(), a=None, b=None)
    net.scale = nn.Parameter(torch.ones(1))
    return net


OPPOSED = torch.ones(400, 1), torch.zeros(400)  # pushes that weight down


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("weight", [None, torch.ones(400)])
def test_nan_outputs_under_bce_are_divergence(fast, weight):
    fitted = model(root_of_weight(), "sgd", "bce", lr=0.02, fast=fast)
    before = weights(fitted)
    with pytest.raises(FloatingPointError, match="epoch 1"):
        fit(fitted, fitkit.Batch(*OPPOSED, weight), batch_size=2)
    assert fitted.history.stop_reason == "diverged"
    assert_same_weights(fitted, before, exactly=True)


def test_a_variant_with_nan_outputs_under_bce_does_not_end_a_sweep():
    def build():
        return model(root_of_weight(), "sgd", "bce", lr=1e-4)

    report = fitkit.compare(build, OPPOSED, 0.2, {"wild": {"lr": 0.5}}, seeds=2, epochs=2, verbose=0)
    assert (report.diverged["baseline"], report.diverged["wild"]) == (0, 2)


def test_bce_scores_a_nan_output_as_nan_and_still_refuses_logits():
    fitted = model(Echo(), loss="bce")
    fitted.module.register_forward_hook(lambda module, x, output: output.sqrt())
    assert math.isnan(fitted.evaluate(([0.25, -1.0], [1, 0]))["loss"])
    with pytest.raises(ValueError, match="bce_with_logits"):
        fitted.evaluate(([0.25, 4.0], [1, 0]))


def returning(function):
    """A module that returns a function of its three logits."""
    return with_forward(lambda self, x: function(self.b(x)))


def twice():
    return returning(lambda logits: (logits, -logits))


def first_of_two(output, target):
    return F.cross_entropy(output[0], target)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": 3}, TypeError, "A loss must be a name.*got 3"),
        ({"loss": [None, None]}, ValueError, "Some output must have a loss"),
        ({"loss": ["mse", "mse"], "loss_weights": 0.5}, TypeError, "loss_weights must be a list or dict.*0.5"),
        ({"metrics": [3]}, TypeError, "A metric must be a name.*got 3"),
        ({"metrics": [MulticlassAccuracy]}, TypeError, "A metric must be a name"),
        ({"metrics": [["accuracy"], ["mae"]]}, TypeError, "use a dict"),
    ],
)
def test_compile_refuses(options, error, message):
    with pytest.raises(error, match=message):
        model(**options)


def test_per_batch_takes_only_functions():
    with pytest.raises(TypeError, match="per_batch takes a function"):
        fitkit.per_batch(MulticlassAccuracy(3))


def assert_refused_before_any_update(fitted, data, error, message, **options):
    before = weights(fitted)
    with pytest.raises(error, match=message):
        fit(fitted, data, **options)
    assert_same_weights(fitted, before, exactly=True)


@pytest.mark.parametrize(
    ("net", "loss", "data", "class_weight", "message"),
    [
        (twice, ["cross_entropy"] * 2, (X, y), {1: 2.0}, "for a model with one loss"),
        (network, "mse", (X, X[:, :3]), {1: 2.0}, "needs a classification loss, got MSELoss"),
        (network, "cross_entropy", (X, y), "even", "'balanced' or a mapping.*'even'"),
        (network, "cross_entropy", (X, np.array(["a", "b", "c"])[y]), {"d": 2.0}, "names 'd', but the classes"),
        (network, "cross_entropy", iter([(X, y)]), "balanced", "known length"),
    ],
)
def test_class_weights_that_cannot_apply(net, loss, data, class_weight, message):
    assert_refused_before_any_update(model(net(), loss=loss), data, ValueError, message, class_weight=class_weight)


def cross_entropy(output, target):
    return F.cross_entropy(output, target)


def without_forward():
    return nn.ModuleDict({"layer": nn.Linear(5, 3)})


def of_one_column():
    return network(outputs=1)


VOID = y.masked_fill(X[:, 0] > 0, 255)
GAPS = (X[:, :3] > 0).float().masked_fill(X[:, 2:] > 1, -100)  # single labels of some rows are ignored


@pytest.mark.parametrize(
    ("net", "options", "data", "error", "message"),
    [
        (network, {"loss": None}, (X, y), ValueError, "With loss=None the module must return a scalar"),
        (without_forward, {}, (X, y), ValueError, "Override compute_loss to train it"),
        (network, {}, ((X, X), y), TypeError, "A tuple of inputs goes to the module as its arguments"),
        (network, {"loss": cross_entropy}, (X, VOID), ValueError, "not a class: Target 255"),
        (network, {"loss": lambda *pair: cross_entropy(*pair).item()}, (X, y), TypeError, r"tensor.*\.item\(\)"),
        (network, {"loss": lambda output, target: (output - target).mean()}, X, ValueError, "inputs only"),
        (network, {"loss": cross_entropy}, fitkit.Batch(X, y, X[:, 0].abs()), ValueError, "one loss for each weight"),
        (twice, {}, (X, y), TypeError, "CrossEntropyLoss needs one tensor of targets for one tensor of outputs"),
        (twice, {"loss": first_of_two, "shift_labels": True}, (X, y), TypeError, "shift_labels=True needs one tensor"),
        (network, {"loss": nn.MultiLabelSoftMarginLoss()}, (X, GAPS), ValueError, "cannot ignore single labels"),
        (of_one_column, {}, (X, y.clamp(max=1)), ValueError, "one output per class.*bce_with_logits"),
        (network, {}, (X, torch.stack([y, y], 1)), ValueError, r"needs class labels of shape \(32,\).*\(32, 2\)"),
    ],
)
def test_losses_that_do_not_fit_the_module_or_the_data(net, options, data, error, message):
    assert_refused_before_any_update(model(net(), **options), data, error, message)


def test_a_later_batch_may_not_move_the_class_axis():
    second, last = (torch.randn(2, 3, 5), y[:10].view(2, 5)), (torch.randn(2, 3, 5), y[:6].view(2, 3))
    with pytest.raises(ValueError, match=r"shape \(2, 3, 5\) needs class labels of shape \(2, 5\)"):
        model(Echo()).evaluate([second, last])


@pytest.mark.parametrize("error", [NotImplementedError, RuntimeError, TypeError, AttributeError])
@pytest.mark.parametrize("net", [network, of_one_column])
def test_an_error_in_the_users_loss_reaches_them_unchanged(error, net):
    raised = error("from my own code")

    def loss(output, target):
        raise raised

    with pytest.raises(error) as caught:
        fit(model(net(), loss=loss), (X, y))
    assert caught.value is raised


def test_built_in_functions_have_no_signature_but_serve_as_loss_and_metric():
    found = model(Echo(), loss=torch.dist, metrics=[torch.dist]).evaluate(([3.0, 0.0], [0.0, 4.0]))
    assert found == {"loss": 5, "dist": 5}


def test_a_numpy_metric_that_needs_the_real_rows_gets_flat_targets():
    order = np.arange(len(X))

    def last_error(output, target):
        return (output.numpy()[order, 0] - target.numpy())[-1]

    fitted = model(Echo(), loss="mse", metrics=[last_error])
    assert fitted.evaluate((X[:, :1], X[:, 1]), batch_size=len(X))["last_error"] == pytest.approx(X[-1, 0] - X[-1, 1])


def in_torch(y_true, y_pred):
    return y_true.eq(y_pred).float().mean()


def own_loss():
    return returning(lambda logits: logits.square().mean())


def with_logits():
    return returning(lambda logits: (logits, logits.square().mean()))


BOTH_KINDS = MulticlassAccuracy(3) + torchmetrics.MeanSquaredError()


@pytest.mark.parametrize(
    ("net", "loss", "metric", "data", "error", "message"),
    [
        (own_loss, None, "accuracy", (X, y), ValueError, "Metrics need the module's output"),
        (with_logits, None, "accuracy", X, ValueError, "Metrics need targets"),
        (twice, first_of_two, "accuracy", (X, y), TypeError, "'accuracy' needs one tensor of outputs"),
        (twice, first_of_two, sk.accuracy_score, (X, y), TypeError, "'accuracy_score' needs one tensor of outputs"),
        (network, "cross_entropy", lambda output, target: None, (X, y), TypeError, "must give a number, got None"),
        (network, "cross_entropy", fitkit.per_batch(lambda *_: {"a": 1}), (X, y), TypeError, "must give one number"),
        (network, "cross_entropy", in_torch, (X, y), TypeError, "got NumPy arrays"),
        (network, "cross_entropy", BinaryAccuracy(), (X, y), ValueError, "two classes, but the output has 3"),
        (network, "cross_entropy", BOTH_KINDS, (X, y), ValueError, "different forms of input"),
        (network, "bce_with_logits", sk.hamming_loss, (X, GAPS), ValueError, "cannot ignore single columns"),
    ],
)
def test_metrics_that_do_not_fit_the_module_or_the_data(net, loss, metric, data, error, message):
    assert_refused_before_any_update(model(net(), loss=loss, metrics=[metric]), data, error, message)


def test_a_metric_function_is_refused_where_the_batches_cannot_be_joined():
    net = returning(lambda logits: (logits, "a remark"))
    with pytest.raises(ValueError, match=r"cannot be joined: they hold a str.*per_batch"):
        model(net, loss=first_of_two, metrics=[first_of_two]).evaluate((X, y), batch_size=10)


LOGITS = torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0))
TAGS = y[:24].view(6, 4).masked_fill(torch.arange(4) > torch.arange(6)[:, None], -100)


def test_a_metric_written_for_items_gets_the_labelled_items():
    found = model(Echo(), metrics=[cross_entropy]).evaluate((LOGITS, TAGS))
    assert found["cross_entropy"] == pytest.approx(F.cross_entropy(LOGITS.flatten(0, 1), TAGS.flatten()).item())


def test_a_metric_of_whole_sequences_may_be_zero():
    def wrong_sequences(output, target):
        return ((output.argmax(2) != target) & (target != -100)).any(1)

    right = LOGITS.argmax(2).masked_fill(TAGS == -100, -100)
    assert model(Echo(), metrics=[wrong_sequences]).evaluate((LOGITS, right))["wrong_sequences"] == 0
