import math

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import Echo, assert_same_weights, batches, classes, fit, model, network
from torch import nn
from torch.nn import functional as F

from fitkit import Batch
from fitkit.data.dist import SINGLE_PROCESS
from fitkit.objectives import accumulator
from fitkit.objectives.scores import NamedTracker


def scores(outputs, targets, /, loss, size=1, weight=None, **options):
    """By `evaluate`, after checking that training and validation report the same."""
    fitted, data = model(Echo(), loss=loss, lr=0.0, **options), Batch(outputs, targets, weight)
    found, history = fitted.evaluate(data, batch_size=size), fit(fitted, data, data, batch_size=size)
    for name, value in found.items():
        assert history[name] == pytest.approx([value]) == history[f"val_{name}"]
    return found


def test_the_loss_is_a_mean_over_rows():
    assert scores([0.0, 0.0, 3.0], [0.0, 0.0, 0.0], "mae", size=2) == {"loss": 1.0}


def test_class_weights_of_a_torch_loss():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0], dtype=torch.float64))
    assert scores([[0, 0], [math.log(3), 0]], [0, 1], loss)["loss"] == pytest.approx(1.21301, abs=1e-5)


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), F.mse_loss, lambda a, b: (a - b).square().mean()])
@pytest.mark.parametrize("targets", [[1.0, 2.0, 3.0], [1, 2, 3]])
def test_a_flat_target_meets_one_column(loss, targets):
    assert scores([[1.0], [2.0], [3.0]], targets, loss, size=3) == {"loss": 0}


@pytest.mark.parametrize(("output", "target"), [((3, 3), (3,)), ((3, 2), (3, 1)), ((3, 1), (3, 2))])
@pytest.mark.parametrize("loss", ["mse", F.l1_loss, nn.SmoothL1Loss(), "bce_with_logits"])
def test_any_other_mismatch_raises(loss, output, target):
    with pytest.raises(ValueError, match="one shape"):
        scores(torch.ones(output), torch.ones(target), loss, size=3)


@pytest.mark.parametrize("metric", ["accuracy", torchmetrics.classification.BinaryAccuracy()])
def test_small_logits_are_not_taken_for_probabilities(metric):
    assert scores([0.3, -2.0], [1, 0], "bce_with_logits", metrics={"hits": metric})["hits"] == 1
    assert scores([0.3, 0.4], [1, 1], "bce_with_logits", metrics={"hits": metric})["hits"] == 1


def test_accuracy_counts_rows_not_classes():
    assert scores([[1.0, 0.0]] * 4, [0, 0, 0, 1], "cross_entropy", metrics=["accuracy"])["accuracy"] == 0.75


def test_rmse_takes_one_root():
    assert scores([0.0, 2.0], [0.0, 0.0], "mse", metrics=["rmse"])["rmse"] == pytest.approx(2**0.5)


@pytest.mark.parametrize("loss", ["mae", lambda output, target: (output - target).abs()])
def test_row_weights_weigh_the_loss_but_not_the_metrics(loss):
    assert scores([0.0, 4.0], [0.0, 0.0], loss, weight=[3, 1], metrics=["mae"]) == {"loss": 1, "mae": 2}


def test_the_penalty_stays_out_of_the_loss():
    net = nn.Linear(1, 1)
    net.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.ones(1)})
    history = fit(model(net, "sgd", "mse", l1=0.1, lr=0.5), ([[1.0]], [3.0]))
    assert history.history == {"loss": [0], "penalty": [pytest.approx(0.2)]}
    assert (net.weight.item(), net.bias.item()) == pytest.approx((1.95, 1))


NAMES = ["accuracy", "f1", "precision", "recall", "auroc"]


def by_sklearn(labels, guesses, probabilities, average, **options):
    rates = sk.precision_recall_fscore_support(labels, guesses, average=average, zero_division=0)
    area = sk.roc_auc_score(labels, probabilities, **options)
    return {"precision": rates[0], "recall": rates[1], "f1": rates[2], "auroc": area}


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("loss", ["cross_entropy", "nll"])
def test_class_metrics_match_sklearn(count, loss):
    logs, labels = torch.randn(600, count).log_softmax(1), torch.randint(count, (600,))
    if count == 2:
        expected = by_sklearn(labels, logs.argmax(1), logs[:, 1], "binary")
    else:
        expected = by_sklearn(labels, logs.argmax(1), logs.exp(), "macro", multi_class="ovr")
    expected |= {"accuracy": sk.accuracy_score(labels, logs.argmax(1)), "loss": F.nll_loss(logs, labels).item()}
    assert scores(logs, labels, loss, size=2, metrics=NAMES) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(90,), (90, 3)])
def test_binary_and_multi_label_metrics_match_sklearn(shape):
    logits, labels = torch.randn(shape), torch.rand(shape) > 0.6
    expected = by_sklearn(labels, logits > 0, logits, "macro" if len(shape) > 1 else "binary")
    expected["accuracy"] = ((logits > 0) == labels).float().mean().item()
    custom = lambda output, target: F.binary_cross_entropy_with_logits(output, target.float())  # noqa: E731
    for outputs, loss, options in [
        (logits, "bce_with_logits", {}),
        (logits.sigmoid(), "bce", {}),
        (logits, custom, {"outputs": "logits"}),
    ]:
        found = scores(outputs, labels, loss, size=7, metrics=NAMES, **options)
        assert {name: found[name] for name in NAMES} == pytest.approx(expected, rel=1e-5)


def test_regression_metrics_match_sklearn_far_from_zero():
    truth = torch.randn(80, 2) + 1e4
    guess = truth + 0.5 * torch.randn(80, 2)
    found = scores(guess, truth, "mse", size=7, metrics=["mae", "r2", torchmetrics.MeanSquaredError()])
    assert found["mae"] == pytest.approx(sk.mean_absolute_error(truth, guess), rel=1e-5)
    assert found["r2"] == pytest.approx(sk.r2_score(truth.double(), guess.double()), rel=1e-5)
    assert found["mean_squared_error"] == pytest.approx(found["loss"], rel=1e-5)


@pytest.mark.parametrize("with_gaps", [False, True])
@pytest.mark.parametrize("offset", [1e8, -1e12])
def test_r2_does_not_depend_on_the_mean_of_the_targets(offset, with_gaps, monkeypatch):
    monkeypatch.setattr(accumulator, "MOST_BATCHES", 2)  # so that several sums are merged
    truth = torch.randn(80, 2, dtype=torch.float64) + offset
    guess = truth + 0.5 * torch.randn(80, 2)
    skipped = 30 * with_gaps  # the second column has no target in the first batches
    expected = sk.r2_score(truth[:, 0], guess[:, 0]), sk.r2_score(truth[skipped:, 1], guess[skipped:, 1])
    truth[:skipped, 1] = -1
    fitted = model(Echo().double(), loss="mse", metrics=["r2"], ignore_index=-1 if with_gaps else None)
    assert fitted.evaluate(batches(guess, truth, size=7))["r2"] == pytest.approx(sum(expected) / 2, rel=1e-6)


@pytest.mark.parametrize(("error", "expected"), [(0, 1), (0.5, 0)])
def test_r2_of_constant_targets_is_that_of_sklearn(error, expected):
    truth = torch.full((30,), 0.1, dtype=torch.float64)
    assert model(Echo().double(), loss="mse", metrics=["r2"]).evaluate((truth + error, truth))["r2"] == expected


def test_r2_goes_on_from_the_sums_of_a_version_1_checkpoint():
    truth = torch.randn(20, 1, dtype=torch.float64) + 5
    guess = truth + 0.5 * torch.randn(20, 1)
    head = model(Echo(), loss="mse").train_setup.objective.heads.sole
    tracker, early = NamedTracker("r2", head, torch.device("cpu")), truth[:12]
    tracker.load_state_dict({"sums": ((guess - truth)[:12].square().sum(0), early.sum(0), early.square().sum(0), 12)})
    tracker.update(guess[12:], truth[12:])
    assert tracker.compute(SINGLE_PROCESS) == pytest.approx(sk.r2_score(truth, guess))


def test_a_torchmetrics_object_keeps_train_and_validation_apart():
    metric = torchmetrics.classification.MulticlassRecall(2, average=None)
    fitted = model(Echo(), metrics={"recall": metric})
    history = fit(fitted, ([[1.0, 0.0]] * 2, [0, 1]), ([[0.0, 1.0]] * 2, [0, 1]), epochs=2)
    assert (history["recall/0"], history["val_recall/0"], metric.update_count) == ([1, 1], [0, 0], 0)


@pytest.mark.parametrize("classes_last", [True, False])
def test_padding_is_ignored_by_the_loss_and_every_kind_of_metric(classes_last):
    logits, labels = torch.randn(9, 6, 4), torch.randint(4, (9, 6))
    labels[torch.rand(9, 6) < 0.4] = labels[3] = -100
    kept = labels != -100
    hits = (logits.argmax(2) == labels)[kept].float().mean().item()
    metrics = {
        "named": "accuracy",
        "object": torchmetrics.Accuracy("multiclass", num_classes=4),
        "function": lambda output, target: (output.argmax(1) == target).float().mean(),
    }
    found = scores(logits if classes_last else logits.mT, labels, "cross_entropy", metrics=metrics)
    loss = F.cross_entropy(logits[kept], labels[kept]).item()
    assert found == pytest.approx({"loss": loss, **dict.fromkeys(metrics, hits)})


@pytest.mark.parametrize("as_list", [True, False])
def test_a_batch_of_only_ignored_labels_takes_no_step(as_list):
    X, y = classes(12)
    padded, plain = (model(loss=nn.CrossEntropyLoss(ignore_index=7), weight_decay=0.1) for _ in range(2))
    data = torch.cat([X[:4], X]), torch.cat([torch.full((4,), 7), y])
    as_batches = list(zip(data[0].split(4), data[1].split(4), strict=True))
    fit(padded, as_batches if as_list else data, batch_size=4, shuffle=False)
    fit(plain, (X, y), batch_size=4, shuffle=False)
    assert_same_weights(padded, plain)


def test_classes_are_read_alike_with_or_without_metrics_and_after_another_compile():
    multi_hot = torch.tensor([[1.0, 0, 0]] + [[1.0, 1, 0]] * 3)
    tags = torch.randint(3, (4, 7))
    for x, target, loss, expected in [
        (torch.randn(4, 5), multi_hot, lambda a, b: F.binary_cross_entropy_with_logits(a, b), torch.sigmoid),
        (torch.randn(4, 7, 5), tags, lambda a, b: F.cross_entropy(a.flatten(0, 1), b.flatten()), nn.Softmax(-1)),
        (torch.randn(4, 7, 5), tags, "cross_entropy", nn.Softmax(-1)),
    ]:
        fitted = model(loss=loss, outputs="logits")
        fit(fitted, (x, target), batch_size=1, shuffle=False)
        fitted.compile("sgd", loss, outputs="logits")
        torch.testing.assert_close(fitted.predict_proba(x), expected(fitted.module(x)))
        assert fitted.predict_classes(x).shape == target.shape
    assert model().predict_classes(x).shape == tags.shape


def test_a_function_metric_gets_the_targets_that_the_loss_gets():
    class TwoColumns(Echo):
        def forward(self, x):
            return super().forward(x).split(1, dim=1)

    def error(outputs, targets):
        return sum((output - target).square().mean() for output, target in zip(outputs, targets, strict=True))

    x = torch.randn(9, 2)
    assert model(TwoColumns(), loss=error, metrics=[error]).evaluate((x, x.unbind(1))) == {"loss": 0, "error": 0}


def test_an_output_whose_class_axis_is_unclear_is_refused():
    with pytest.raises(ValueError, match="Either axis"):
        scores(torch.randn(2, 4, 4), torch.zeros(2, 4, dtype=torch.long), "cross_entropy")


@given(size=st.integers(1, 45), weighted=st.booleans(), fast=st.booleans(), seed=st.integers(0, 3))
def test_results_do_not_depend_on_the_batch_size(size, weighted, fast, seed):
    X, y = classes(40, seed)
    y[::7] = -100
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5]), label_smoothing=0.1)
    fitted = model(network(0.5, batch_norm=True), loss=loss, metrics=NAMES, fast=fast)
    data = Batch(X, y, X[:, 4].relu() if weighted else None)
    found, whole = (fitted.evaluate(data, batch_size=each) for each in (size, "full"))
    assert found == pytest.approx(whole, rel=1e-5)
    if not weighted:
        assert found["loss"] == pytest.approx(F.cross_entropy(fitted.module.eval()(X), y, loss.weight).item(), rel=1e-5)


def test_torchmetrics_of_another_task_get_their_own_layout():
    logits, labels = torch.randn(60), torch.rand(60) > 0.5
    pair, hits = torch.stack([0 * logits, logits], 1), ((logits > 0) == labels).float().mean().item()
    kinds = torchmetrics.classification
    for outputs, loss, metric in [
        (pair, "cross_entropy", kinds.BinaryAccuracy()),
        (pair, "cross_entropy", kinds.MultilabelAccuracy(2)),
        (logits[:, None], "bce_with_logits", kinds.MulticlassAccuracy(2, average="micro")),
    ]:
        assert scores(outputs, labels.long(), loss, size=7, metrics={"hits": metric})["hits"] == pytest.approx(hits)


def test_a_function_sees_sequences_of_values_of_any_length():
    data = [(torch.randn(4, length, 2), torch.randn(4, length, 2)) for length in (3, 5)]
    errors = torch.cat([(output - target).flatten() for output, target in data])
    fitted = model(Echo(), loss="mse", metrics={"middle": lambda output, target: (output - target).median()})
    assert fitted.evaluate(data)["middle"] == errors.median()


@pytest.mark.parametrize("ignored", [(slice(5), slice(None)), (slice(5), 0)])
def test_a_function_gets_no_ignored_values(ignored):
    guess, truth = torch.randn(20, 2), torch.randn(20, 2)
    truth[ignored] = -999
    worst = {"worst": lambda output, target: {"error": (output - target).abs().max()}}
    found = scores(guess, truth, "mse", size=10, ignore_index=-999, metrics=worst)
    assert found["worst/error"] == pytest.approx((guess - truth)[truth != -999].abs().max().item())


def test_class_weights_and_row_weights_multiply():
    (logits, labels), weight = classes(20), torch.rand(20)
    history = fit(model(Echo(), lr=0.0), Batch(logits, labels, weight), class_weight={1: 3.0})
    weight = weight * torch.where(labels == 1, 3, 1)
    expected = (F.cross_entropy(logits, labels, reduction="none") * weight).sum() / weight.sum()
    assert history["loss"] == pytest.approx([expected.item()])


def test_row_weights_apply_to_a_subclass_of_a_torch_loss():
    class Doubled(nn.L1Loss):
        def forward(self, output, target):
            return 2 * super().forward(output, target)

    assert scores([0.0, 4.0], [0.0, 0.0], Doubled(), size=2, weight=[3, 1]) == {"loss": 2}


def test_shifted_weights_and_one_hot_rows_move_with_their_labels():
    logits, labels, weight = torch.randn(6, 5, 3), torch.randint(3, (6, 5)), torch.rand(6, 5)
    each = F.cross_entropy(logits[:, :-1].movedim(2, 1), labels[:, 1:], reduction="none")
    expected = ((each * weight[:, 1:]).sum() / weight[:, 1:].sum()).item()
    for targets in (labels, F.one_hot(labels, 3)):
        found = scores(logits, targets, "cross_entropy", size=4, weight=weight, shift_labels=True)
        assert found["loss"] == pytest.approx(expected, rel=1e-5)
