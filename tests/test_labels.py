"""Every way to spell the same labels gives the same loss, gradient, class weighting and metrics."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import Echo, assert_same_weights, batches, classes, fit, model
from torch import nn
from torch.nn import functional as F

from fitkit import Batch

ROWS, CLASSES = 12, 3
METRICS = ["accuracy", "f1", "iou", "balanced_accuracy", "perplexity", sk.matthews_corrcoef]


class Dense(nn.Module):
    """Scores each position. The classes are on `axis`."""

    def __init__(self, axis, outputs=CLASSES):
        super().__init__()
        torch.manual_seed(1)
        self.linear, self.axis = nn.Linear(4, outputs), axis

    def forward(self, x):
        return self.linear(x).movedim(-1, self.axis)


def one_hot(dtype):
    def spell(labels, axis):
        hot = F.one_hot(labels.clamp(0, CLASSES - 1), CLASSES) * ((labels >= 0) & (labels < CLASSES))[..., None]
        return hot.movedim(-1, axis).to(dtype)

    return spell


SPELLINGS = {
    "sparse": lambda labels, axis: labels,
    "int32": lambda labels, axis: labels.numpy().astype(np.int32),
    "list": lambda labels, axis: labels.tolist(),
    "column": lambda labels, axis: labels.unsqueeze(axis),
    "column on the other axis": lambda labels, axis: labels.unsqueeze(-axis),
    "whole floats": lambda labels, axis: labels.double(),
    "column of whole floats": lambda labels, axis: labels.float().unsqueeze(axis),
    **{f"one-hot {dtype}": one_hot(dtype) for dtype in (torch.float64, torch.int64, torch.uint8, torch.bool)},
}
FRAMES = {
    "pandas": pd.Series,
    "pandas frame": lambda labels: pd.DataFrame({"kind": labels}),
    "pandas categories": lambda labels: pd.Series(labels, dtype="category"),
    "pandas dummies": lambda labels: pd.get_dummies(pd.Series(labels)),
    "polars": pl.Series,
    "polars frame": lambda labels: pl.DataFrame({"kind": labels}),
    "polars dummies": lambda labels: pl.Series("kind", labels).to_dummies(),
    "arrow": lambda labels: pa.chunked_array([labels]),
    "arrow table": lambda labels: pa.table({"kind": labels}),
}


def data_of(shape, ignored, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(ROWS, *shape, 4, generator=generator)
    labels = torch.randint(CLASSES, (ROWS, *shape), generator=generator)
    labels.view(-1)[:CLASSES] = torch.arange(CLASSES)
    if ignored is not None:
        labels[CLASSES:][torch.rand(labels[CLASSES:].shape, generator=generator) < 0.3] = ignored
    return x, labels


def by_hand(x, labels, ignored, class_weights):
    """One step of SGD on all rows. Returns the network, the training loss and the scores before the step."""
    net = Dense(-1)
    kept = labels != ignored if ignored is not None else torch.ones_like(labels, dtype=torch.bool)
    logits, truth = net(x)[kept], labels[kept]
    loss = F.cross_entropy(logits, truth, class_weights)
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.5).step()
    plain, guesses = F.cross_entropy(logits, truth).item(), logits.argmax(1)
    scores = {
        "accuracy": sk.accuracy_score(truth, guesses),
        "f1": sk.f1_score(truth, guesses, average="macro"),
        "iou": sk.jaccard_score(truth, guesses, average="macro"),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, guesses),
        "perplexity": np.exp(plain),
        "matthews_corrcoef": sk.matthews_corrcoef(truth, guesses),
    }
    return net, loss.item(), {"loss": plain, **scores}


def check(x, labels, spelled, axis, size, ignored=None, class_weight=None, **options):
    kept = labels[labels != ignored] if ignored is not None else labels.flatten()
    balanced = len(kept) / (CLASSES * kept.bincount())
    table = {"None": None, "balanced": balanced.float(), "{1: 9}": torch.tensor([1.0, 9, 1])}[str(class_weight)]
    expected, loss, scores = by_hand(x, labels, ignored, table)
    options |= {"ignore_index": 255} if ignored == 255 else {}
    fitted = model(Dense(axis), "sgd", lr=0.5, metrics=METRICS, accumulate=ROWS, **options)
    assert fitted.evaluate((x, spelled), batch_size=size) == pytest.approx(scores, rel=1e-5, abs=1e-7)
    fitted = model(Dense(axis), "sgd", lr=0.5, metrics=METRICS, accumulate=ROWS, **options)
    history = fit(fitted, (x, spelled), batch_size=size, class_weight=class_weight)
    assert history.row(1) == pytest.approx(history.row(1) | scores | {"loss": loss}, rel=1e-5, abs=1e-7)
    assert_same_weights(fitted, expected)
    assert torch.equal(fitted.predict_classes(x), expected(x).argmax(-1))


@settings(max_examples=250)
@given(
    spelling=st.sampled_from(list(SPELLINGS)),
    shape=st.sampled_from([(), (5,), (2,), (4, 6)]),
    axis=st.sampled_from([1, -1]),
    size=st.sampled_from([1, 2, 5, ROWS]),
    ignored=st.sampled_from([None, -100, 255]),
    class_weight=st.sampled_from([None, {1: 9}, "balanced"]),
    loss=st.sampled_from(["cross_entropy", nn.CrossEntropyLoss, F.cross_entropy]),
    fast=st.booleans(),
    seed=st.integers(0, 3),
)
def test_class_labels_in_any_form(spelling, shape, axis, size, ignored, class_weight, loss, fast, seed):
    x, labels = data_of(shape, ignored, seed)
    check(x, labels, SPELLINGS[spelling](labels, axis), axis, size, ignored, class_weight, loss=loss, fast=fast)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("spell", FRAMES.values(), ids=FRAMES)
def test_class_labels_of_any_frame_library(spell, class_weight):
    x, labels = data_of((), None, 0)
    check(x, labels, spell(labels.numpy()), 1, 5, class_weight=class_weight)


@settings(max_examples=120)
@given(
    dtype=st.sampled_from([torch.int64, torch.float64, torch.int16]),
    shape=st.sampled_from([(), (5,), (4, 6)]),
    has_column=st.tuples(st.booleans(), st.booleans()),
    axis=st.sampled_from([1, -1]),
    size=st.sampled_from([1, 5, ROWS]),
    ignored=st.sampled_from([None, -100, 255]),
    is_weighted=st.booleans(),
)
def test_yes_or_no_labels_in_any_form(dtype, shape, has_column, axis, size, ignored, is_weighted):
    x, labels = data_of(shape, ignored, 0)
    labels[labels == 2] = 0
    expected = Dense(-1, 1)
    kept = labels <= 1 if ignored != -100 else labels >= 0
    logits, truth = expected(x)[..., 0][kept], labels[kept].float()
    weight = 1 + 8 * truth * is_weighted
    loss = (F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * weight).sum() / weight.sum()
    loss.backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()

    net = Dense(axis, 1)
    if not has_column[0]:
        net.register_forward_hook(lambda module, inputs, output: output.squeeze(axis))
    spelled = (labels.unsqueeze(axis) if has_column[1] else labels).to(dtype)
    options = {"metrics": ["dice", "auroc"], "ignore_index": 255 if ignored == 255 else None}
    fitted = model(net, "sgd", "bce_with_logits", lr=0.5, accumulate=ROWS, **options)
    if is_weighted and spelled.ndim == 2 and spelled.shape[1] > 1:
        with pytest.raises(ValueError, match="several labels per row"):
            fit(fitted, (x, spelled), class_weight={1: 9})
        return
    history = fit(fitted, (x, spelled), batch_size=size, class_weight={1: 9} if is_weighted else None)
    assert history["loss"] == pytest.approx([loss.item()], rel=1e-5)
    assert_same_weights(fitted, expected)
    if len(shape) != 1 or has_column[0]:  # two axes are taken for several labels, which are scored column by column
        assert history["dice"] == pytest.approx([sk.f1_score(truth, logits > 0)])
        assert history["auroc"] == pytest.approx([sk.roc_auc_score(truth, logits.detach())])


@pytest.mark.parametrize("loss", ["cross_entropy", lambda out, y: F.cross_entropy(out.mT, y, reduction="none")])
@pytest.mark.parametrize("size", [1, 5])
def test_a_weight_for_each_time_step(loss, size):
    x, labels = data_of((5,), -100, 0)
    weight, expected = torch.rand(ROWS, 5), Dense(-1)
    mass = weight * (labels >= 0)
    value = (F.cross_entropy(expected(x).mT, labels, reduction="none") * mass).sum() / mass.sum()
    value.backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    fitted = model(Dense(-1), "sgd", loss, lr=0.5, accumulate=ROWS)
    assert fit(fitted, Batch(x, labels, weight), batch_size=size)["loss"] == pytest.approx([value.item()], rel=1e-5)
    assert_same_weights(fitted, expected)
    with pytest.raises(ValueError, match=r"\(\d, 4\)"):
        fit(fitted, Batch(x, labels, weight[:, :4]), batch_size=size)


def test_class_weights_follow_the_pixels_that_augment_moves():
    x, labels = data_of((4, 6), None, 0)
    flip = lambda batch: Batch(batch.x.flip(2), batch.y.flip(2), batch.weight)  # noqa: E731
    fitted = model(Dense(1), "sgd", lr=0.5, augment=flip)
    fit(fitted, (x, labels), class_weight={1: 9})
    assert_same_weights(fitted, by_hand(x, labels, None, torch.tensor([1.0, 9, 1]))[0])


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_labels_that_augment_masks_do_not_count():
    x, labels = data_of((5,), None, 0)
    fitted = model(Dense(-1), "sgd", lr=0.5, accumulate=ROWS, augment=lambda b: Batch(b.x, b.y.where(b.y > 0, -100)))
    fit(fitted, (x, labels), batch_size=2)
    assert_same_weights(fitted, by_hand(x, labels.where(labels > 0, -100), -100, None)[0])


def test_one_hot_targets_that_fit_both_axes_are_refused():
    square = torch.eye(3).repeat(4, 1, 1)
    with pytest.raises(ValueError, match="Either axis"):
        model(Echo()).evaluate((torch.randn(4, 3, 3), square))
    logits = torch.randn(4, 3, 3)
    found = model(Echo(), loss=nn.CrossEntropyLoss()).evaluate((logits, square))
    assert found["loss"] == pytest.approx(F.cross_entropy(logits, square).item())


def test_training_may_have_probabilities_where_validation_has_labels():
    x, labels = data_of((), None, 0)
    history = fit(model(Dense(1), lr=0.0), (x, 0.7 * F.one_hot(labels) + 0.1), (x, labels), epochs=2)
    assert history["val_loss"][1] == pytest.approx(F.cross_entropy(Dense(1)(x), labels).item())


@pytest.mark.parametrize("loss", ["cross_entropy", lambda out, y: F.cross_entropy(out.view(-1, CLASSES), y.view(-1))])
@pytest.mark.parametrize("size", [1, 5])
def test_shift_labels_scores_each_position_against_the_next_label(loss, size):
    x, labels = data_of((5,), -100, 1)
    labels[4, 1:] = -100  # nothing is left of this row
    expected, value, scores = by_hand(x[:, :-1], labels[:, 1:], -100, None)
    hits = lambda output, target: (output.argmax(-1) == target).float().mean()  # noqa: E731
    options = {"metrics": {"accuracy": "accuracy", "hits": hits}, "shift_labels": True, "accumulate": ROWS}
    fitted = model(Dense(-1), "sgd", loss, lr=0.5, **options)
    found = fit(fitted, (x, labels), batch_size=size).row(1)
    assert (found["loss"], found["accuracy"], found["hits"]) == pytest.approx((value, *[scores["accuracy"]] * 2))
    assert_same_weights(fitted, expected)


def test_shift_labels_needs_time_steps():
    with pytest.raises(ValueError, match="each time step"):
        fit(model(Dense(1), shift_labels=True), data_of((), None, 0))


def test_ignore_index_serves_regression_too():
    outputs, targets = torch.randn(9, 2), torch.randn(9, 2).where(torch.rand(9, 2) < 0.7, -999)
    kept = targets != -999
    found = model(Echo(), loss="mse", ignore_index=-999, metrics=["mae", "mse", "r2"]).evaluate(
        batches(outputs, targets, size=2)
    )
    r2 = np.mean([sk.r2_score(targets[kept[:, c], c], outputs[kept[:, c], c]) for c in range(2)])
    errors = (outputs - targets)[kept]
    square = errors.square().mean().item()
    assert found == pytest.approx({"loss": square, "mse": square, "mae": errors.abs().mean().item(), "r2": r2})


@pytest.mark.parametrize("loss", ["mae", lambda output, target: (output - target).abs().mean()])
@pytest.mark.parametrize("targets", [[-100, -3, 5, -100], [-100, 3, 5, -100], [-100.0, 3, 5, -100]])
def test_minus_100_is_a_number_in_regression(loss, targets):
    found = model(Echo(), loss=loss, metrics=["mae"]).evaluate((torch.zeros(4), targets), batch_size=1)
    assert found == {"loss": 52, "mae": 52}


def test_two_ignore_indexes_are_refused():
    with pytest.raises(ValueError, match="Keep one"):
        model(loss=nn.CrossEntropyLoss(ignore_index=0), ignore_index=255)


@pytest.mark.parametrize("form", [torch.tensor, np.array, pl.Series, lambda years: [float(year) for year in years]])
def test_targets_keep_their_precision_beside_bfloat16_weights(form):
    seen, years = [], [2019.0, 2020.0, 2021.0, 2022.0]
    net = nn.Linear(1, 1).bfloat16()
    fitted = model(net, loss=lambda output, target: seen.append(target) or output.sum())
    fitted.evaluate((torch.ones(4, 1), form(years)))
    assert seen[-1].tolist() == years
    errors = (torch.tensor(years) - net(torch.ones(1).bfloat16()).item()).abs()
    history = fit(model(copy.deepcopy(net), loss="mae", metrics=["mae"]), (torch.ones(4, 1), form(years)))
    assert history["loss"] + history["mae"] == pytest.approx([errors.mean().item()] * 2)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("batch_size", [1, 8, 32, "full"])
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_summed_loss_is_per_labelled_row_at_any_batch_size(has_weights, batch_size, fast):
    X, y = classes(70)
    y[:40], weight = -100, torch.rand(70) if has_weights else torch.ones(70)
    fitted = model(loss=nn.CrossEntropyLoss(reduction="sum"), fast=fast)
    expected = (F.cross_entropy(fitted.module(X), y, reduction="none") * weight).sum() / weight[40:].sum()
    data = Batch(X, y, weight if has_weights else None)
    assert fitted.evaluate(data, batch_size=batch_size)["loss"] == pytest.approx(expected.item())
