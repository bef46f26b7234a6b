"""Metric functions, scikit-learn's metrics, torchmetrics objects and the named metrics, against their own libraries."""

from functools import partial

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import Echo, assert_same_weights, batches, classes, fit, model, network
from torch import nn
from torch.nn import functional as F
from torchmetrics import classification as tc
from torchmetrics import segmentation, text, wrappers

import fitkit


def score(metric, outputs, targets, loss="cross_entropy", size=3, **options):
    """By `evaluate`, after checking that training reports the same."""
    fitted = model(Echo(), loss=loss, lr=0.0, metrics={"it": metric}, **options)
    found = fitted.evaluate((outputs, targets), batch_size=size)["it"]
    assert fit(fitted, (outputs, targets), batch_size=size, shuffle=False)["it"] == pytest.approx([found])
    return found


def own_f1(output, target):
    guess = output.argmax(1)
    return 2 * (guess * target).sum() / (guess.sum() + target.sum() + 1e-9)


def test_a_function_sees_the_whole_pass():
    labels = (torch.arange(64_000) >= 56_000).long()
    assert score(own_f1, F.one_hot(labels).float(), labels, size=32) == pytest.approx(1)


def test_a_function_gets_the_targets_as_they_were_given():
    seen, hot = [], F.one_hot(torch.arange(7) % 3)
    score(lambda output, target: seen.append(target) or 0, torch.randn(7, 3), hot)
    assert torch.equal(seen[-1], hot)
    values = torch.randn(7)
    assert score(lambda out, y: (out.squeeze(-1) - y).abs().max(), values[:, None], values, "mse") == 0


def test_no_function_is_broadcast_whatever_it_computes_with():
    values = torch.arange(4.0)
    assert score(lambda out, y: abs(out.numpy() - y.numpy()).mean(), values[:, None], values, "mse") == 0
    assert score(lambda out, y: abs(out.numpy()[:, 0] - y.numpy()).mean(), values[:, None], values, "mse") == 0
    assert score(lambda out, y: ((out > 0) & y).sum(), values[:, None], [0, 1, 1, 0], "bce_with_logits") == 2
    assert score(torchmetrics.KendallRankCorrCoef(), values[:, None], values, "mse") == pytest.approx(1)


def test_per_batch_is_a_mean_over_the_real_batches():
    sizes = fitkit.per_batch(lambda output, target: len(target))
    assert score(sizes, *classes(1000), size=30) == pytest.approx((990 * 30 + 10 * 10) / 1000)
    found = model(metrics=[fitkit.per_batch(sk.accuracy_score), "accuracy"]).evaluate(classes(), batch_size=7)
    assert found["accuracy_score"] == pytest.approx(found["accuracy"])


@pytest.mark.parametrize("large", ["train", "val"])
def test_a_pass_too_large_to_hold_is_refused_before_any_update(large):
    net = nn.Linear(1, 100_000)
    before, few, many = net.weight.clone(), classes(8), classes(20_000)
    data = {part: (x[:, :1], y) for part, (x, y) in {"train": few, "val": few, large: many}.items()}
    with pytest.raises(ValueError, match=r"'own_f1'.*7\.5 GB.*per_batch"):
        fit(model(net, metrics=[own_f1]), **data)
    with pytest.raises(ValueError, match=r"7\.5 GB"):
        model(net, metrics=[own_f1]).evaluate(data[large])
    assert torch.equal(net.weight, before)


def naive(output, target):
    return (output.argmax(-1) == target).float().mean()


def masking(output, target):
    return (output.argmax(2) == target).sum() / (target != -100).sum()


def whole_sequences(output, target):
    return ((output.argmax(-1) == target) | (target == -100)).all(-1).float().mean()


@given(seed=st.integers(0, 30), size=st.integers(1, 8), is_trimmed=st.booleans())
def test_padding_counts_in_no_function_whether_or_not_it_knows_of_padding(seed, size, is_trimmed):
    torch.manual_seed(seed)
    labels, lengths = torch.randint(3, (8, 9)), torch.randint(4, 10, (8,))
    logits = torch.randn(8, 9, 3) + 2 * F.one_hot(labels)
    labels[torch.arange(9) >= lengths[:, None]] = -100
    data = batches(logits, labels, lengths, size=size)
    data = [(a[:, : n.max()], b[:, : n.max()]) if is_trimmed else (a, b) for a, b, n in data]
    metrics = [naive, masking, whole_sequences, sk.accuracy_score]
    found = model(Echo(), metrics=metrics).evaluate(data)
    expected = [masking(logits, labels).item()] * 2 + [whole_sequences(logits, labels).item()]
    assert list(found.values())[1:] == pytest.approx([*expected, expected[0]])
    each = model(Echo(), metrics=[fitkit.per_batch(naive)]).evaluate(data)
    assert each["naive"] == pytest.approx(expected[0])


def test_a_function_that_can_take_neither_form_is_refused():
    labels = torch.tensor([[0, 1, 2, -100]] * 2)
    with pytest.raises(ValueError, match="does not leave out the label -100"):
        score(lambda out, y: (out.argmax(2) == y).float().mean(), F.one_hot(labels.clamp(0)).float(), labels)
    guesses = F.one_hot(torch.tensor([[0, 1, 2, 0], [0, 0, 2, 0]])).float()
    with pytest.raises(ValueError, match="belong to one row"):
        score(lambda out, y: (out.argmax(-1) == y).all(-1).float().mean(), guesses, labels)


def test_sklearns_functions_get_the_truth_first():
    assert score(sk.r2_score, [[1.0], [2.0], [3.0]], [0, 2, 4], "mse", size=1) == pytest.approx(0.75)
    keras_style = lambda y_true, y_pred: (y_pred - y_true).sum()  # noqa: E731
    assert score(keras_style, [1.0, 2.0], [0.0, 0.0], lambda out, y: (out - y).abs().mean()) == 3


@pytest.mark.parametrize("loss", ["cross_entropy", "bce_with_logits"])
def test_sklearns_functions_of_two_classes(loss):
    labels = (torch.arange(40) >= 30).long()  # the first batches have one class
    logits = torch.randn(40) + labels
    outputs = logits if loss == "bce_with_logits" else torch.stack([0 * logits, logits], dim=1)
    for function in (sk.f1_score, sk.cohen_kappa_score, partial(sk.fbeta_score, beta=2)):
        assert score(function, outputs, labels, loss) == pytest.approx(function(labels, logits > 0))
    for function in (sk.roc_auc_score, sk.log_loss, sk.brier_score_loss, sk.average_precision_score):
        assert score(function, outputs, labels, loss) == pytest.approx(function(labels, logits.double().sigmoid()))


def test_sklearns_functions_of_several_classes():
    labels = torch.arange(40) // 10
    logits = torch.randn(40, 4) + F.one_hot(labels)
    for function in (partial(sk.roc_auc_score, multi_class="ovo"), sk.top_k_accuracy_score):
        assert score(function, logits, labels) == pytest.approx(function(labels, logits.double().softmax(1)))
    assert score(sk.mean_absolute_error, logits, labels) == sk.mean_absolute_error(labels, logits.argmax(1))
    assert score(sk.hinge_loss, logits, labels) == pytest.approx(sk.hinge_loss(labels, logits))
    found = model(Echo(), metrics=[partial(sk.recall_score, average=None)]).evaluate((logits, labels))
    assert [found[f"recall_score/{c}"] for c in range(4)] == list(
        sk.recall_score(labels, logits.argmax(1), average=None)
    )
    fitted = model(metrics=[sk.f1_score])
    with pytest.raises(ValueError, match="average"):
        fit(fitted, classes())
    assert_same_weights(fitted, network(), exactly=True)


@pytest.mark.parametrize(("metric", "best"), [(sk.r2_score, max), (sk.mean_absolute_error, min)])
def test_the_better_side_of_sklearns_functions_is_known(metric, best):
    data, name = (classes()[0], classes()[0][:, 0]), f"val_{metric.__name__}"
    fitted = model(network(outputs=1), loss="mse", metrics=[metric])
    history = fit(fitted, data, data, 3, [fitkit.EarlyStopping(monitor=name)])
    assert history[name][history.best_epoch - 1] == best(history[name])


def sequences(ignored=-100):
    labels = torch.randint(3, (20, 4))
    logits = torch.randn(20, 4, 3) + 1.5 * F.one_hot(labels)
    return logits, labels.where(torch.rand(20, 4) < 0.8, ignored)


@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.parametrize("axis", [1, -1])
def test_objects_get_sequences_in_their_own_layout(axis, ignored):
    logits, labels = sequences(ignored)
    for make, scores in [
        (partial(tc.MulticlassExactMatch, 3), logits.mT),
        (partial(tc.MulticlassCalibrationError, 3), logits.mT.softmax(1)),
        (text.Perplexity, logits),
    ]:
        expected = make(ignore_index=ignored)(scores, labels).item()
        for metric in (make(), make(ignore_index=-100)):
            found = score(metric, logits.movedim(-1, axis), labels, ignore_index=ignored)
            assert found == pytest.approx(expected, rel=1e-5)


def test_an_objects_own_ignore_index_holds_too():
    logits, labels = sequences()
    expected = (logits.argmax(2) == labels)[labels > 0].float().mean().item()
    assert score(tc.MulticlassAccuracy(3, average="micro", ignore_index=0), logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize("input_format", ["one-hot", "index"])
def test_segmentation_objects_get_masks(input_format):
    masks = torch.randint(3, (6, 8, 5))
    logits = torch.randn(6, 3, 8, 5) + F.one_hot(masks).movedim(-1, 1)
    void = torch.rand(6, 8, 5) < 0.2
    guess, truth = ((F.one_hot(each) * ~void[..., None]).movedim(-1, 1) for each in (logits.argmax(1), masks))
    found = score(
        segmentation.DiceScore(3, input_format=input_format), logits, masks.masked_fill(void, 255), ignore_index=255
    )
    assert found == pytest.approx(segmentation.DiceScore(3)(guess, truth).item())
    found = score(segmentation.DiceScore(1), logits[:, :1], masks == 0, "bce_with_logits")
    assert found == pytest.approx(segmentation.DiceScore(1)(logits[:, :1] > 0, masks[:, None] == 0).item())


def test_wrapped_objects_get_probabilities_too():
    logits, labels = torch.rand(100) * 0.4 + 0.01, (torch.arange(100) < 77).long()
    assert score(tc.BinaryAccuracy() * 100, logits, labels, "bce_with_logits") == pytest.approx(77)
    assert score(1 - tc.BinaryAccuracy(), logits[:, None], labels, "bce_with_logits") == pytest.approx(0.23)
    fitted = model(Echo(), loss="bce_with_logits", metrics={"it": wrappers.MinMaxMetric(tc.BinaryAccuracy())})
    assert fitted.evaluate((logits, labels))["it/raw"] == pytest.approx(0.77)


def test_the_users_own_object_follows_the_rule_for_flat_targets():
    class Error(torchmetrics.MeanMetric):
        def update(self, output, target):
            super().update((output.squeeze(1) - target).abs())

    values = torch.randn(7)
    assert score(Error(), values[:, None] + 1, values, "mse") == pytest.approx(1)
    assert score(torchmetrics.MeanAbsoluteError(), values[:, None] + 1, values, "mse") == pytest.approx(1)


def test_a_collection_may_stand_anywhere():
    collection = torchmetrics.MetricCollection({"hits": tc.MulticlassAccuracy(3, average="micro")})
    for metrics, name in [
        ([collection, "accuracy"], "hits"),
        ({"all": collection, "accuracy": "accuracy"}, "all/hits"),
    ]:
        found = model(metrics=metrics).evaluate(classes())
        assert found[name] == pytest.approx(found["accuracy"])


@pytest.mark.parametrize("name", ["val_loss", "val_accuracy", "lr", "dropout", "loss", "loss/0", "train_eval_loss"])
def test_a_name_that_the_fit_uses_is_refused(name):
    with pytest.raises(ValueError, match="is taken"):
        model(metrics={name: "accuracy"})


def test_the_named_metrics_match_torchmetrics():
    logits, labels = sequences()
    options = {"num_classes": 3, "ignore_index": -100}
    for name, expected in {
        "balanced_accuracy": tc.MulticlassRecall(**options)(logits.mT, labels),
        "average_precision": tc.MulticlassAveragePrecision(**options)(logits.mT.softmax(1), labels),
        "iou": tc.MulticlassJaccardIndex(**options)(logits.mT, labels),
        "dice": tc.MulticlassF1Score(**options)(logits.mT, labels),
        "perplexity": text.Perplexity(ignore_index=-100)(logits, labels),
    }.items():
        assert score(name, logits, labels) == pytest.approx(expected.item(), rel=1e-5)
    logits, labels = logits[:, 0, 0], labels[:, 0] == 0
    for name, expected in {
        "balanced_accuracy": sk.balanced_accuracy_score(labels, logits > 0),
        "average_precision": tc.BinaryAveragePrecision()(logits.sigmoid(), labels.long()).item(),
        "iou": tc.BinaryJaccardIndex()(logits.sigmoid(), labels).item(),
        "mse": sk.brier_score_loss(labels, logits.sigmoid()),
    }.items():
        assert score(name, logits, labels, "bce_with_logits") == pytest.approx(expected, rel=1e-5)


def test_labels_whose_number_changes_are_refused_with_the_way_forward():
    data = [(torch.randn(2, steps), torch.rand(2, steps).round()) for steps in (4, 6)]
    with pytest.raises(ValueError, match="last axis of length 1"):
        model(Echo(), loss="bce_with_logits", metrics=["f1"]).evaluate(data)
    assert model(Echo(), loss="bce_with_logits", metrics=["f1"]).evaluate([(x[..., None], y) for x, y in data])["f1"]


@pytest.mark.parametrize(
    ("loss", "read"),
    [
        ("bce", lambda p: p),
        ("bce_with_logits", lambda p: p.logit()[:, None]),
        ("cross_entropy", lambda p: torch.stack([1 - p, p], dim=1).log() + 3),
        ("nll", lambda p: torch.stack([1 - p, p], dim=1).log()),
    ],
)
def test_a_threshold_is_a_probability(loss, read):
    outputs = read(torch.tensor([0.1, 0.29, 0.31, 0.6]))
    assert model(Echo(), loss=loss).predict_classes(outputs, threshold=0.3).tolist() == [0, 0, 1, 1]
    assert model(Echo(), loss=loss).predict_classes(outputs).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("threshold", "message"), [(0.3, "two classes"), (30, "below 1")])
def test_a_threshold_that_means_nothing_is_refused(threshold, message):
    with pytest.raises(ValueError, match=message):
        model().predict_classes(classes()[0], threshold=threshold)


def test_functions_and_wrapped_objects_resume_inside_an_epoch(monkeypatch):
    monkeypatch.setattr("fitkit.objectives.accumulator.MOST_BATCHES", 2)

    def train(*callbacks):
        metrics = {"own": own_f1, "each": fitkit.per_batch(naive), "wrapped": tc.MulticlassAccuracy(3) * 100}
        return fit(model(metrics=metrics), classes(), None, 2, callbacks, batch_size=5, seed=0).history

    def die(batch, logs):
        if batch == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(fitkit.Checkpoint("run.pt", every_steps=1), fitkit.LambdaCallback(on_train_batch_begin=die))
    assert train(fitkit.Checkpoint("run.pt", resume=True)) == train()
