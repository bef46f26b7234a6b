"""A loss that is right in the plain loop gives the plain loop's weights."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Echo, assert_same_weights, batches, by_hand, classes, fit, model, network, with_forward
from torch import nn
from torch.nn import functional as F

import fitkit
from fitkit import Batch

X, y = classes(12)
PRICES = X[:, 0] + X[:, 1]


def pairwise(out, y):
    return (torch.sign(y[:, None] - y[None, :]) * (out.T - out)).relu().mean()


def cox(out, y):
    return -(out.squeeze(1) - ((y[None, :] >= y[:, None]) * out.squeeze(1).exp()).sum(1).log()).mean()


RIGHT_WHEN_FLAT = [
    lambda out, y: (out.squeeze(-1) - y).abs().mean(),
    lambda out, y: (out[:, 0] - y).square().mean(),
    lambda out, y: F.mse_loss(out.view(-1), y),
    lambda out, y: F.huber_loss(out, y.unsqueeze(1)),
    lambda out, y: (out - y[:, None]).abs().mean(),
    lambda out, y: (out.view_as(y) - y).abs().mean(),
    lambda out, y: (out.flatten() * y).sum() / len(y),
    lambda out, y: (out.squeeze(1) + torch.randn_like(y) - y).abs().mean(),
    lambda out, y: F.binary_cross_entropy_with_logits(out.squeeze(1), (y > 0).float()),
    pairwise,
    lambda out, y: F.softplus(-(out - out.T) * torch.sign(y.view(-1, 1) - y)).mean(),
    cox,
]
RIGHT_AS_A_COLUMN = [
    lambda out, y: (out - y).abs().mean(),
    lambda out, y: F.mse_loss(out, y),
    lambda out, y: (out + torch.randn_like(out) - y).square().mean(),
    lambda out, y: torch.maximum(0.9 * (y - out), 0.1 * (out - y)).mean(),
    lambda out, y: F.binary_cross_entropy_with_logits(out, (y > 0).float()),
    lambda out, y: (out - y).abs().mean() + (out - out.T).square().mean(),
]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("sizes", [[4, 4, 4], [1, 5, 1, 5], [12]])
@pytest.mark.parametrize("loss", RIGHT_WHEN_FLAT + RIGHT_AS_A_COLUMN)
def test_flat_targets_become_a_column_only_where_the_function_needs_one(loss, sizes, fast):
    data = list(zip(X.split(sizes), PRICES.split(sizes), strict=True))
    right = [(x, target[:, None] if loss in RIGHT_AS_A_COLUMN else target) for x, target in data]
    net = network(outputs=1)
    fitted = model(copy.deepcopy(net), "sgd", loss, lr=0.1, fast=fast)
    torch.manual_seed(0)
    history = fit(fitted, data, epochs=4)
    torch.manual_seed(0)
    assert history["loss"] == pytest.approx(by_hand(net, torch.optim.SGD(net.parameters(), 0.1), right, 4, loss), 1e-4)
    assert_same_weights(fitted, net)


def test_a_function_that_is_right_as_it_stands_is_called_once_a_batch():
    calls = []
    fit(model(network(outputs=1), loss=lambda out, y: calls.append(y.shape) or (out[:, 0] - y).sum()), (X, PRICES))
    assert calls == [(12,)]


@pytest.mark.parametrize("loss", [RIGHT_WHEN_FLAT[0], RIGHT_AS_A_COLUMN[0], RIGHT_AS_A_COLUMN[1]])
def test_the_choice_of_form_never_makes_a_huge_square(loss):
    values = torch.rand(400_000)
    fitted = model(Echo(), loss=loss, metrics={"same": loss})
    assert fitted.evaluate((values[:, None], values), batch_size="full") == {"loss": 0, "same": 0}


def test_each_flat_target_of_several_gets_its_own_form():
    net = with_forward(lambda self, x: (x[:, :1] + 0 * self.b.bias[0], x[:, 1:2]))
    loss = lambda out, y: (out[0].squeeze(1) - y[0]).abs().mean() + (out[1] - y[1]).abs().mean()  # noqa: E731
    assert model(net, loss=loss).evaluate((X, (X[:, 0], X[:, 1]))) == {"loss": 0}


def flattening(out, y):
    return F.cross_entropy(out.flatten(0, 1), y.flatten())


class Subclass(nn.CrossEntropyLoss):
    pass


class Transposing(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return super().forward(output.mT, target)


class Focal(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return F.cross_entropy(output.mT, target, self.weight, reduction="none").square().sum() / (target >= 0).sum()


def shifting(out, y):
    return F.cross_entropy(out[:, :-1].mT, y[:, 1:])


WEIGHTS = torch.tensor([1.0, 5.0, 0.5])
OF_SEQUENCES = [
    (flattening, flattening),
    (shifting, shifting),
    (Focal(WEIGHTS), Focal(WEIGHTS)),
    (partial(F.cross_entropy, weight=WEIGHTS), lambda out, y: F.cross_entropy(out.mT, y, WEIGHTS)),
    (lambda out, y: F.cross_entropy(out.mT, y, WEIGHTS),) * 2,
    (lambda out, y: F.cross_entropy(out.mT, y.clamp(0), ignore_index=0),) * 2,
    (lambda out, y: F.cross_entropy(out.transpose(0, 1).flatten(0, 1), y.T.flatten(), reduction="none"), flattening),
    (lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0], reduction="none"), flattening),
    (lambda out, y: F.cross_entropy(out.mT, y, reduction="none"), flattening),
    (lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), reduction="none"), flattening),
    (Subclass(WEIGHTS), lambda out, y: F.cross_entropy(out.mT, y, WEIGHTS)),
    (Transposing(WEIGHTS), lambda out, y: F.cross_entropy(out.mT, y, WEIGHTS)),
    (
        lambda out, y: F.cross_entropy(out.mT, y, reduction="none").sum(1),
        lambda out, y: F.cross_entropy(out.mT, y, reduction="sum") / len(y),
    ),
]


@settings(max_examples=200)
@given(losses=st.sampled_from(OF_SEQUENCES), size=st.integers(1, 6), is_trimmed=st.booleans(), seed=st.integers(0, 9))
def test_padded_batches_add_up_to_one_batch(losses, size, is_trimmed, seed):
    torch.manual_seed(seed)
    x, labels, lengths = torch.randn(6, 9, 5), torch.randint(3, (6, 9)), torch.randint(4, 10, (6,))
    labels[torch.arange(9) >= lengths[:, None]] = -100
    data = batches(x, labels, lengths, size=size)
    data = [(a[:, : n.max()], b[:, : n.max()]) if is_trimmed else (a, b) for a, b, n in data]
    net = network()
    fitted = model(copy.deepcopy(net), "sgd", losses[0], lr=0.1, accumulate=6)
    history = fit(fitted, data, data, epochs=3)
    expected = by_hand(net, torch.optim.SGD(net.parameters(), 0.1), [(x, labels)], 3, losses[1])
    assert history["loss"] == pytest.approx(expected, rel=1e-5)
    assert history["val_loss"][:2] == pytest.approx(expected[1:], rel=1e-5)
    assert_same_weights(fitted, net)


@pytest.mark.parametrize(
    "loss",
    ["cross_entropy", lambda out, y: (F.cross_entropy(out, y, reduction="none") * (y >= 0)).sum() / (y >= 0).sum()],
)
def test_a_batch_without_labels_keeps_its_place_in_an_update(loss):
    labels, net = y.where(torch.arange(12) % 5 != 1, -100), network()
    fitted = model(copy.deepcopy(net), "sgd", loss, lr=0.1, accumulate=4)
    fit(fitted, (X, labels), batch_size=1, shuffle=False)
    by_hand(net, torch.optim.SGD(net.parameters(), 0.1), batches(X, labels, size=4), 1)
    assert_same_weights(fitted, net)


def test_a_function_may_learn_from_a_batch_without_labels():
    loss = lambda out, y: F.cross_entropy(out, y, reduction="sum") + out.square().mean()  # noqa: E731
    data, net = batches(X, y.where(torch.arange(12) < 4, -100), size=4), network()
    fitted = model(copy.deepcopy(net), "sgd", loss, lr=0.1)
    fit(fitted, data)
    by_hand(net, torch.optim.SGD(net.parameters(), 0.1), data, 1, loss)
    assert_same_weights(fitted, net)


@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, Subclass, Transposing])
def test_a_loss_object_smooths_in_training_only(kind):
    logits, labels = torch.randn(4, 6, 3), torch.randint(3, (4, 6))
    criterion = kind(label_smoothing=0.1)
    edit = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(criterion, "label_smoothing", epoch / 5))
    history = fit(model(Echo(), loss=criterion, lr=0.0), [(logits, labels)] * 4, (logits, labels), 3, [edit])
    plain, *smoothed = (F.cross_entropy(logits.mT, labels, label_smoothing=s).item() for s in (0, 0.1, 0.2, 0.4))
    assert history["loss"] + history["val_loss"] == pytest.approx([*smoothed, plain, plain, plain])


SIGNS = (y > 0) * 2.0 - 1
OF_SEVERAL = {
    "gaussian": (
        nn.GaussianNLLLoss(),
        lambda self, x: (self.b(x)[:, :1], self.b(x)[:, 1:2].exp()),
        PRICES,
        lambda out, y: F.gaussian_nll_loss(out[0], y[:, None], out[1]),
    ),
    "cosine": (
        F.cosine_embedding_loss,
        lambda self, x: (self.a(x), x),
        SIGNS,
        lambda out, y: F.cosine_embedding_loss(*out, y),
    ),
    "ranking": (
        nn.MarginRankingLoss(0.5),
        lambda self, x: (self.b(x)[:, :1], self.b(x)[:, 1:2]),
        SIGNS,
        lambda out, y: F.margin_ranking_loss(*out, y[:, None], 0.5),
    ),
    "triplet": (
        nn.TripletMarginLoss,
        lambda self, x: (self.a(x), x, -x),
        SIGNS,
        lambda out, y: F.triplet_margin_loss(*out),
    ),
}


@pytest.mark.parametrize(("loss", "forward", "target", "plain"), OF_SEVERAL.values(), ids=OF_SEVERAL)
def test_torchs_losses_of_three_tensors_take_a_tuple_of_outputs(loss, forward, target, plain):
    net = with_forward(forward)
    fitted = model(copy.deepcopy(net), "sgd", loss, lr=0.1, accumulate=3)
    history = fit(fitted, (X, target), epochs=3, batch_size=5)
    expected = by_hand(net, torch.optim.SGD(net.parameters(), 0.1), [(X, target)], 3, plain)
    assert history["loss"] == pytest.approx(expected, rel=1e-5)
    assert_same_weights(fitted, net)
    with pytest.raises(ValueError, match="wrap it"):
        fit(model(loss=loss), (X, target))


def test_ctc_takes_a_tuple_of_targets():
    net = with_forward(lambda self, x: self.b(x).log_softmax(-1).transpose(0, 1))
    x, targets = torch.randn(5, 9, 5), (torch.randint(1, 3, (5, 3)), torch.full((5,), 9), torch.tensor([1, 2, 3, 3, 2]))
    expected = F.ctc_loss(net(x), *targets).item()
    assert fit(model(net, loss=nn.CTCLoss(), accumulate=3), (x, targets), batch_size=2)["loss"] == [
        pytest.approx(expected)
    ]


def test_a_function_of_other_arguments_is_refused_with_the_wrapper_to_write():
    with pytest.raises(TypeError, match=r"takes \(decoded, x, mean\).*loss=lambda output, target"):
        model(loss=lambda decoded, x, mean: decoded)


def own_mean(self, x, labels):
    return F.cross_entropy(self.b(x), labels)


def custom(compute_loss, loss=None, **options):
    return type("Custom", (fitkit.Model,), {"compute_loss": compute_loss})(network()).compile("sgd", loss, **options)


def per_row(self, batch):
    return F.cross_entropy(self.module(batch.x), batch.y, reduction="none")


@pytest.mark.parametrize("options", [{"class_weight": {1: 9}}, {"train": Batch(X, y, 1 + 8.0 * (y == 1))}])
def test_weights_are_applied_or_refused(options):
    options = {"train": (X, y), **options}
    expected = network()
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 9, 1]))
    by_hand(expected, torch.optim.SGD(expected.parameters(), 0.1), [(X, y)], 1, weighted)
    for compute_loss, loss in [
        (per_row, None),
        (lambda self, batch: (per_row(self, batch) * batch.weight).sum() / batch.weight.sum(), None),
        (lambda self, batch: fitkit.Model.compute_loss(self, batch), "cross_entropy"),
    ]:
        fitted = custom(compute_loss, loss, lr=0.1, accumulate=3)
        fit(fitted, batch_size=5, **options)
        assert_same_weights(fitted, expected)
    with pytest.raises(ValueError, match="mean that compute_loss returns"):
        fit(custom(lambda self, batch: per_row(self, batch).mean()), **options)
    with pytest.raises(ValueError, match="mean that the module returns"):
        fit(model(with_forward(own_mean), loss=None), **options)


@pytest.mark.parametrize("as_count", [int, lambda count: count])
@pytest.mark.parametrize("size", [1, 5])
def test_compute_loss_gives_its_own_count_and_targets(as_count, size):
    def of_chosen_rows(self, batch):
        chosen = batch.x[:, 4] > 0
        output, target = self.module(batch.x)[chosen], batch.x[chosen, :3].argmax(1)
        loss = F.cross_entropy(output, target)
        return {"loss": loss, "output": output, "target": target, "count": as_count(chosen.sum()), "twice": 2 * loss}

    chosen, net = X[:, 4] > 0, network()
    accuracy = (net(X).argmax(1) == y)[chosen].float().mean().item()
    [loss] = by_hand(net, torch.optim.SGD(net.parameters(), 0.1), [(X[chosen], y[chosen])], 1)
    fitted = custom(of_chosen_rows, lr=0.1, accumulate=12, metrics=["accuracy"])
    found = fit(fitted, X, batch_size=size).history
    assert found == {
        name: [pytest.approx(v)] for name, v in {"loss": loss, "accuracy": accuracy, "twice": 2 * loss}.items()
    }
    assert_same_weights(fitted, net)


@pytest.mark.parametrize(("extra", "message"), [({"count": -1}, "'count'"), ({"val_loss": 0}, "taken")])
def test_the_dict_of_compute_loss_is_checked(extra, message):
    with pytest.raises(ValueError, match=message):
        fit(custom(lambda self, batch: {"loss": per_row(self, batch), **extra}), (X, y))


def test_a_module_may_take_its_targets_and_return_a_tuple_with_its_loss():
    def forward(self, idx, targets=None):
        logits = self.b(idx)
        return logits, None if targets is None else F.cross_entropy(logits.mT, targets, ignore_index=-1)

    x, labels, net = torch.randn(6, 4, 5), torch.randint(-1, 3, (6, 4)), with_forward(forward)
    labels[:, 0] = 1
    logits, loss = net(x, labels)
    fitted = model(net, loss=None, metrics=["accuracy"], ignore_index=-1)
    hits = (logits.argmax(2) == labels).sum() / (labels >= 0).sum()
    assert fitted.evaluate((x, labels), batch_size=1) == pytest.approx({"loss": loss.item(), "accuracy": hits.item()})
    with pytest.raises(ValueError, match="ignore_index=-1"):
        model(net, loss=None, metrics=["accuracy"]).evaluate((x, labels))
