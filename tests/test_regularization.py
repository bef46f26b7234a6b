import copy
import itertools
import math

import joblib
import numpy as np
import pytest
import torch
from scipy import stats
from support import Script, assert_same_weights, batches, by_hand, classes, fit, model, network, weights
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import swa_utils

import fitkit
from fitkit import Batch, EarlyStopping, WeightAveraging, compare
from fitkit.experiments.report import mean_and_margin

X, y = DATA = classes(48)


def test_augment_changes_training_batches_alone():
    def mixup(batch):
        target = F.one_hot(batch.y, 3).float()
        return Batch(0.7 * batch.x + 0.3 * batch.x.flip(0), 0.7 * target + 0.3 * target.flip(0))

    fitted, net = model(augment=mixup, metrics=["accuracy"]), network()
    history = fit(fitted, DATA, DATA, 3, batch_size=8, shuffle=False)
    by_hand(net, optim.Adam(net.parameters()), [mixup(Batch(*pair))[:2] for pair in batches(X, y, size=8)], 3)
    assert_same_weights(fitted, net)
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(net(X), y).item(), rel=1e-5)


@pytest.mark.parametrize("size", [8, "full"])
def test_augment_may_write_in_place(size):
    mine = X.clone()
    fitted = model(augment=lambda batch: batch._replace(x=batch.x.add_(1)), lr=0.0)
    history = fit(fitted, (mine, y), epochs=3, batch_size=size)
    assert torch.equal(mine, X) and history["loss"] == pytest.approx([fitted.evaluate((X + 1, y))["loss"]] * 3)


def test_augment_must_keep_the_batch_whole():
    with pytest.raises(TypeError, match="return a Batch"):
        fit(model(augment=lambda batch: batch.x), DATA)
    with pytest.raises(ValueError, match="dropped the row weights"):
        fit(model(augment=lambda batch: Batch(batch.x, batch.y)), Batch(X, y, torch.ones(48)))


def test_eval_train_measures_without_dropout():
    fitted = model(network(0.8), label_smoothing=0.3, lr=0.1)
    history = fit(fitted, DATA, epochs=9, eval_train=True)
    assert history["train_eval_loss"][-1] == pytest.approx(fitted.evaluate(DATA)["loss"])
    assert history["train_eval_loss"][-1] != pytest.approx(history["loss"][-1], rel=0.01)


def test_uniform_averaging_matches_torchs_with_right_batch_norm_statistics():
    fitted, net = model(network(batch_norm=True), lr=0.05), network(batch_norm=True)
    history = fit(fitted, DATA, DATA, 3, [WeightAveraging(None)], batch_size=8, shuffle=False)
    averaged, data = swa_utils.AveragedModel(net), batches(X, y, size=8)
    by_hand(net, optim.Adam(net.parameters(), 0.05), data, 3, after_step=lambda: averaged.update_parameters(net))
    swa_utils.update_bn(data, averaged)
    uncounted = [{k: v for k, v in weights(each).items() if "tracked" not in k} for each in (fitted, averaged.module)]
    assert_same_weights(*uncounted)
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(averaged.eval()(X), y).item(), rel=1e-4)


def test_an_exponential_average_forgets_the_start_of_a_short_run():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    climbing = model(net, "sgd", lambda output, target: -output.sum(), lr=1.0)
    fit(climbing, ([[1.0]], [0.0]), epochs=100, callbacks=[WeightAveraging()])
    assert 85 < net.weight.item() < 95  # the plain weight went from 1 to 100
    nn.init.zeros_(net.weight)
    fit(climbing, ([[1.0]], [0.0]), epochs=100, callbacks=[WeightAveraging(0.5)])
    assert net.weight.item() == pytest.approx(99)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_stopper_restores_averaged_weights_in_any_order(order):
    script, fitted = Script([3, 1, 2, 4]), model(network(0.2, batch_norm=True))
    callbacks = [WeightAveraging(), EarlyStopping(patience=2), script]
    fit(fitted, DATA, DATA, 9, [callbacks[place] for place in order], seed=0)
    short = model(network(0.2, batch_norm=True))
    fit(short, DATA, DATA, 2, [WeightAveraging()], seed=0)
    assert_same_weights(fitted, short, exactly=True)


def build():
    net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.0), nn.Linear(64, 1))
    return fitkit.Model(net, "cpu").compile("sgd", "mse", momentum=0.9, lr=0.05)


def noise(rows=100):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, 8, generator=generator), torch.randn(rows, generator=generator)


def test_a_report():
    vary = {"weight_decay": [0.2, 0], "lr": [1000.0]}
    report = compare(build, noise(200), 0.6, vary, seeds=4, epochs=400, batch_size="full")
    table = report.to_pandas()
    assert list(table) == [
        *("variant", "train_loss", "val_loss", "best_val_loss", "best_epoch"),
        *("change", "change_low", "change_high", "verdict", "regularizes"),
    ]
    assert table.variant.tolist() == ["baseline", "weight_decay=0.2", "weight_decay=0", "lr=1000.0"]
    assert table.verdict.tolist() == ["unclear", "better", "unclear", "worse"]
    assert table.regularizes.tolist() == [False, True, False, False]
    finals = [[history["val_loss"][-1] for history in report.histories[name]] for name in table.variant[:2]]
    interval = stats.ttest_rel(finals[1], finals[0]).confidence_interval()
    assert (table.change_low[1], table.change_high[1]) == pytest.approx(tuple(interval), rel=1e-4)
    assert "lr=1000.0: 4 of 4 fits diverged" in str(report) and "not the choice of validation rows" in str(report)
    assert "<table>" in report._repr_html_() and len(report.plot(path="report.png").axes[0].collections) == 3


@pytest.mark.parametrize("count", [2, 3, 5, 30, 200])
def test_the_interval_is_students(count):
    values = torch.randn(count).tolist()
    assert mean_and_margin(values)[1] == pytest.approx(stats.t.ppf(0.975, count - 1) * stats.sem(values), rel=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_variants_share_their_start_and_their_batches(fast):
    fits = []

    def watched():
        fitted, seen = build(), []
        fits.append((fitted.module[0].weight.tolist(), seen))
        return fitted.compile("sgd", "mse", fast=fast, augment=lambda batch: seen.extend(batch.y.tolist()) or batch)

    before = torch.get_rng_state()
    compare(watched, noise(), 0.2, {"dropout": [0.5]}, seeds=2, epochs=3)
    first, second, first_varied, second_varied = fits[-4:]
    assert first == first_varied and second == second_varied
    assert first[0] != second[0] and first[1] != second[1] and sorted(first[1]) == sorted(second[1])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_jobs_change_no_result(backend):
    options = {"vary": {"dropout": [0.5]}, "seeds": 2, "epochs": 5, "callbacks": [EarlyStopping()]}
    with joblib.parallel_config(backend):
        side_by_side = compare(build, noise(), 0.2, jobs=2, **options)
    in_turn = compare(build, noise(), 0.2, **options)
    assert (side_by_side.rows, side_by_side.histories) == (in_turn.rows, in_turn.histories)


def test_a_change_without_effect_is_rarely_given_a_verdict():
    """The noise that a dropout rate of nearly 0 shifts is the only difference between the two sides."""

    def shaken():
        net = nn.Sequential(nn.Dropout(0.0), nn.Linear(8, 1))
        jitter = lambda batch: batch._replace(y=batch.y + torch.randn_like(batch.y))  # noqa: E731
        return fitkit.Model(net, "cpu").compile("sgd", "mse", lr=0.1, augment=jitter, fast=False)

    data, rows = noise(40), []
    for first in range(0, 1500, 5):
        seeds = range(first, first + 5)
        rows.append(compare(shaken, data, data, {"dropout": [1e-9]}, seeds=seeds, epochs=2, batch_size=20).rows[1])
    assert all(row["change"] != 0 for row in rows)
    print(verdicts := sum(row["verdict"] != "unclear" for row in rows), "verdicts in 300 comparisons")
    assert 5 <= verdicts <= 27  # 15 are expected


def test_one_seed_gives_no_verdict():
    row = compare(build, noise(), 0.2, {"lr": [0.001]}, seeds=1).rows[1]
    assert (row["verdict"], row["change_high"]) == ("unclear", math.inf) and np.isfinite(row["change"])


@pytest.mark.parametrize(
    ("make", "vary", "message"),
    [
        (build, {"label_smoothing": [0.1]}, "cannot be set"),
        (build, {"width": [3]}, "not a setting"),
        (build, {"lr": [0.1, 0.1]}, "different values"),
        (lambda shared=build(): copy.copy(shared), {"lr": [0.1]}, "new module"),  # noqa: B008
        (lambda shared=nn.Dropout(0.0): model(network().append(shared)), {"dropout": [0.5]}, "deepcopy"),  # noqa: B008
        (network, {"lr": [0.1]}, "compiled Model"),
    ],
)
def test_compare_refuses(make, vary, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(make, noise(), 0.2, vary)


@pytest.mark.parametrize("callback", [fitkit.Checkpoint("run.pt", resume=True), fitkit.Schedule(lr={1: 0.1})])
def test_compare_refuses_callbacks_that_would_make_the_variants_equal(callback):
    with pytest.raises(ValueError, match=type(callback).__name__):
        compare(build, noise(), 0.2, {"lr": [0.5]}, callbacks=[callback])
