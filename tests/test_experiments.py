"""`cross_validate` and `compare`: their folds, their statistics against SciPy's, and their verdicts."""

import copy
import gc
import math
import os
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from support import batches, classes, fit, model, network, with_forward
from test_preprocessing import TwoHeads, lazy, people
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import fitkit
from benchmarks import calibration
from fitkit import EarlyStopping, compare, cross_validate
from fitkit.experiments.folds import folds_for_seeds, k_folds
from fitkit.experiments.intervals import t_quantile


def build():
    net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.0), nn.Linear(64, 1))
    return fitkit.Model(net, "cpu").compile("sgd", "mse", momentum=0.9, lr=0.05)


def classifier(loss="cross_entropy", outputs=2, **options):
    net = nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.Dropout(0.0), nn.Linear(16, outputs))
    options = {"lr": 0.01, "metrics": ["accuracy", "auroc"], **options}
    return fitkit.Model(net, "cpu", preprocess=True).compile("adam", loss, **options)


def noise(rows=100, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 8, generator=generator), torch.randn(rows, generator=generator)


@given(st.integers(12, 200), st.integers(2, 6), st.booleans(), st.integers(0, 9))
def test_folds_score_each_row_once_and_keep_classes_and_groups(rows, count, has_groups, seed):
    random = np.random.default_rng(seed)
    y, groups = random.permutation(rows) % 3 == 0, random.permutation(rows) % 11 if has_groups else None
    folds = k_folds((random.normal(size=(rows, 2)), y), count, [seed], "random", groups)
    assert sorted(np.concatenate([fold.scored.rows for fold in folds])) == list(range(rows))
    for fold in (fold.with_own_watch() for fold in folds):
        parts = fold.train.rows, fold.watched.rows, fold.scored.rows
        assert sorted(np.concatenate(parts)) == list(range(rows)) and all(map(len, parts))
        assert (
            sum(len(set(groups[part])) for part in parts) == 11
            if has_groups
            else abs(y[parts[2]].sum() - y.sum() / count) <= 1
        )


@given(st.integers(20, 200), st.floats(0.05, 0.9), st.sampled_from(["random", "tail"]))
def test_seeds_take_disjoint_folds_of_the_fraction(rows, fraction, by):
    count = max(1, int(1 / fraction) - (by == "tail"))
    folds = folds_for_seeds(noise(rows), fraction, range(count), by, None)
    scored = np.concatenate([fold.scored.rows for fold in folds])
    assert len(set(scored)) == len(scored) and all(abs(len(f.scored.rows) - fraction * rows) <= 1 for f in folds)
    assert by != "tail" or all(fold.train.rows.max() < fold.scored.rows.min() for fold in folds)


def test_a_series_trains_and_stops_on_the_past_alone():
    X, y = noise(120)
    frame = pd.DataFrame(X.numpy(), index=pd.date_range("2020", periods=120))
    with pytest.raises(ValueError, match="indexed by time"):
        cross_validate(build, (frame, y), epochs=1)
    for fold in (fold.with_own_watch() for fold in k_folds((frame, y), 5, [0], "tail", None)):
        assert fold.train.rows.max() < fold.watched.rows.min() <= fold.watched.rows.max() < fold.scored.rows.min()
    predicted = cross_validate(build, (frame, y), by="tail", epochs=1).out_of_fold
    assert np.isnan(predicted[:20]).all() and np.isfinite(predicted[20:]).all()


@pytest.mark.parametrize("freedom", [1, 2, 4.5, 29, 199, 4000])
@pytest.mark.parametrize("level", [0.95, 0.999])
def test_the_quantile_is_students(freedom, level):
    assert t_quantile(level, freedom) == pytest.approx(stats.t.ppf((1 + level) / 2, freedom), rel=1e-3)


def test_a_result_scores_and_predicts_as_scikit_learn_would_from_its_models():
    frame, labels = people()
    labels = labels.where(frame.index % 5 > 0, "bad")
    result = cross_validate(classifier, (frame, labels), epochs=15, callbacks=[EarlyStopping()])
    truth, held_out = labels == "good", result.out_of_fold
    expected = [
        sk.log_loss(truth, held_out),
        (held_out.argmax(1) == truth).mean(),
        sk.roc_auc_score(truth, held_out[:, 1]),
    ]
    assert [score.mean for score in result.scores.values()] == pytest.approx(expected, rel=1e-4)
    wilson = stats.binomtest(round(expected[1] * 120), 120).proportion_ci(method="wilson")
    assert result.scores["accuracy"][1:] == pytest.approx(tuple(wilson), abs=0.03)
    later, answers = people(seed=1)
    mean = np.mean([each.predict_proba(later) for each in result.models], axis=0)
    np.testing.assert_allclose(result.predict_proba(later), mean, rtol=1e-5)
    np.testing.assert_allclose(result.predict(later), np.mean([m.predict(later) for m in result.models], 0), atol=1e-6)
    assert (result.predict_classes(later, threshold=0.3) == np.where(mean[:, 1] > 0.3, "good", "bad")).all()
    assert result.evaluate((later, answers))["loss"] == pytest.approx(sk.log_loss(answers, mean), rel=1e-4)
    assert len(result.to_pandas()) == len(result.histories) == 5 and "auroc" in str(result)
    assert len(result.plot(path="folds.png").axes) == 1


def test_a_regression_with_two_heads_is_scored_in_the_users_units_and_survives_its_file():
    def two_heads():
        fitted = fitkit.Model(TwoHeads(), "cpu", preprocess=True)
        return fitted.compile("adam", {"status": "cross_entropy", "price": "mse"}, metrics={"price": ["mae"]}, lr=0.01)

    frame, labels = people()
    data = frame, {"status": labels, "price": frame.age * 1000.0}
    result = cross_validate(two_heads, data, 3, seeds=1, epochs=10)
    error = sk.mean_absolute_error(data[1]["price"], result.out_of_fold["price"])
    assert result.scores["mae/price"].mean == pytest.approx(error, rel=1e-4)
    result.save("result.pt")
    reopened = fitkit.CrossValidation.load("result.pt", two_heads)
    assert (reopened.scores, reopened.histories, str(reopened)) == (result.scores, result.histories, str(result))
    np.testing.assert_array_equal(reopened.out_of_fold["status"], result.out_of_fold["status"])
    predicted = reopened.predict_classes(frame)
    assert (predicted["status"] == result.predict_classes(frame)["status"]).all() and reopened.to_pandas().equals(
        result.to_pandas()
    )
    error = sk.mean_absolute_error(data[1]["price"], predicted["price"])
    assert reopened.evaluate(data)["mae/price"] == pytest.approx(error, rel=1e-4)


def test_noise_reads_as_chance_although_a_stopper_picks_the_luckiest_epoch():
    scores = []
    for seed in range(8):
        X, y = noise(100, seed)
        stopper = EarlyStopping("val_accuracy", patience=30)
        result = cross_validate(
            classifier, (X, (y > y.median()).long()), epochs=30, callbacks=[stopper], batch_size="full"
        )
        scores.append((result.scores["accuracy"].mean, np.mean([max(h["val_accuracy"]) for h in result.histories])))
    fair, seen = np.mean(scores, axis=0)
    assert abs(fair - 0.5) < 0.05 and seen > 0.57


@pytest.mark.parametrize("watcher", ["callback", "scheduler", "none"])
def test_whatever_may_act_on_validation_never_sees_the_scored_rows(watcher):
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau if watcher == "scheduler" else None
    callbacks = [fitkit.LambdaCallback()] if watcher == "callback" else [fitkit.Schedule(lr={1: 0.01})] * (not plateau)
    result = cross_validate(
        lambda: build().compile("sgd", "mse", scheduler=plateau), noise(), epochs=1, callbacks=callbacks
    )
    is_same = result.to_pandas().val_loss.tolist() == pytest.approx([each["val_loss"][-1] for each in result.histories])
    assert is_same == (watcher == "none")


def test_a_series_with_groups_never_trains_on_later_rows():
    X, y = classes(120)
    blocks = np.arange(120) // 10
    blocks[[58, 61]] = blocks[[61, 58]]
    for fold in k_folds((X, y), 3, [0], "tail", blocks):
        assert fold.train.rows.max() < fold.scored.rows.min()
    with pytest.raises(ValueError, match="side by side"):
        k_folds((X, y), 3, [0], "tail", np.arange(120) % 12)
    with pytest.raises(ValueError, match="not sorted by time"):
        k_folds((pd.DataFrame({"day": pd.date_range("2020", periods=120)[::-1]}), y), 3, [0], "tail", None)


def test_errors_count_the_users_rows_and_all_folds_judge_a_column_alike():
    def run(x, labels, **roles):
        def make():
            return fitkit.Model(lazy(), "cpu", preprocess=roles).compile("adam", "cross_entropy")

        return fitkit.cross_validate(make, (x, labels), epochs=1, callbacks=[fitkit.EarlyStopping()], verbose=0)

    frame, labels = people(200)
    with pytest.raises(ValueError, match="inf at row 150"):
        run(frame.assign(income=np.where(frame.index == 150, np.inf, 1.0)), labels)
    with pytest.raises(ValueError, match="no label at row 150"):
        run(frame, labels.where(frame.index != 150))
    assert len(run(frame.assign(city=[f"c{row % 95}" for row in range(200)]), labels).models) == 5
    records = frame.to_dict("records")
    records[7] |= {"note": "only here", "extra": 3}
    assert np.isfinite(run(records, labels, note="drop").out_of_fold).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (classes(), {}, "one tuple"),
        ([classes()], {"val": 0.2}, "takes no 'val'"),
        ([classes()], {"groups": "patient"}, "one column"),
        ([classes()], {"groups": np.zeros((50, 2))}, "one column"),
    ],
)
def test_cross_validate_shows_the_call_that_would_work(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fitkit.cross_validate(model, *arguments, epochs=1, **options)


def test_a_class_that_a_fold_lacks_keeps_its_place():
    X, y = noise(40)
    labels = np.array(["a", *np.where(y[1:] > 0, "b", "c")])
    result = cross_validate(lambda: classifier(outputs=3), (X, labels), epochs=1)
    assert all(each.classes == ["a", "b", "c"] for each in result.models)


class OwnLoss(fitkit.Model):
    def compute_loss(self, batch):
        return F.mse_loss(self.module(batch.x)[:, 0], batch.y)


@pytest.mark.parametrize("loss", ["torch", "function", "compute_loss", "loader", "groups"])
def test_with_fixed_weights_the_interval_is_the_paired_t_interval_over_rows(loss):
    def fixed(seed):
        torch.manual_seed(seed)
        function = (lambda a, b: (a[:, 0] - b).square().mean()) if loss == "function" else "mse"
        return (OwnLoss if loss == "compute_loss" else fitkit.Model)(nn.Linear(8, 1), "cpu").compile(
            "sgd", function, lr=0
        )

    X, y = val = noise(60, seed=1)
    groups = (None, np.arange(60) // 3) if loss == "groups" else None
    val = DataLoader(TensorDataset(X, y), 16, shuffle=True) if loss == "loader" else val
    options = {"seeds": 3, "epochs": 1, "groups": groups, "callbacks": [EarlyStopping()]}
    row = compare(lambda: fixed(0), noise(), val, {"other": lambda: fixed(1)}, **options).rows[1]
    losses = [(fixed(seed).predict(X)[:, 0] - y).square().view(20 if groups else 60, -1).mean(1) for seed in (1, 0)]
    assert (row["change_low"], row["change_high"]) == pytest.approx(
        tuple(stats.ttest_rel(*losses).confidence_interval()), rel=1e-3
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_rows_add_up_to_what_evaluate_gives(reduction):
    X, y = classes(70)
    y[:40] = -100
    data = fitkit.Batch(X, y, torch.rand(70))
    fitted = model(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), reduction=reduction), metrics=["f1"])
    scores = fitted.evaluate_rows(data)
    assert scores.means == pytest.approx(fitted.evaluate(data))
    assert scores.totals.sum() / scores.counts.sum() == pytest.approx(scores.means["loss"])
    plain = model().evaluate_rows((X, y)).losses
    np.testing.assert_allclose(plain, F.cross_entropy(network()(X), y, reduction="none").detach(), rtol=1e-5)


def test_copies_of_a_row_in_one_group_buy_no_certainty():
    X, y = noise(120)
    copies = X.repeat(10, 1), (y > 0).long().repeat(10)
    widths = []
    for data, groups in (((X, (y > 0).long()), None), (copies, np.arange(1200) % 120)):
        scores = cross_validate(classifier, data, groups=groups, epochs=10, batch_size="full").scores
        widths.append([scores[name].high - scores[name].low for name in ("loss", "auroc")])
    assert widths[1] == pytest.approx(widths[0], rel=0.4)


def test_a_report():
    vary = {"weight_decay": [0.05, 0, 10], "lr": [1000.0, 0]}
    report = compare(build, noise(), 0.2, vary, epochs=200, batch_size="full")
    table = report.to_pandas().set_index("variant")
    assert list(table) == [
        *("train_loss", "val_loss", "best_val_loss", "best_epoch"),
        *("change", "change_low", "change_high", "verdict", "regularizes", "beats_early_stopping"),
    ]
    assert table.verdict.iloc[:-1].to_dict() == {
        **{"baseline": "unclear", "weight_decay=0.05": "better", "weight_decay=0": "unclear"},
        **{"weight_decay=10": "underfits", "lr=1000.0": "worse", "lr=0": "underfits"},
    }
    assert (
        table.index[-1] == "early stopping" and table.change_high.iloc[-1] < 0 and not table.beats_early_stopping.any()
    )
    assert table.regularizes.tolist()[:3] == [False, True, False]
    finals = [np.mean([history["val_loss"][-1] for history in report.histories[name]]) for name in table.index[:2]]
    assert table.change.iloc[1] == pytest.approx(finals[1] - finals[0], rel=1e-4)
    for line in ("lr=1000.0: 5 of 5 fits diverged", "6 variants tried", "early stopping alone: none"):
        assert line in str(report)
    assert "<table>" in report._repr_html_() and len(report.plot(path="report.png").axes[0].collections) == 5
    labels = report.plot_changes("changes.png").axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == table.index[1:].tolist()


def test_a_report_fits_a_narrow_terminal(monkeypatch):
    report = fitkit.compare(model, classes(), 0.2, {"weight_decay": [0.0001, 10]}, epochs=3, verbose=0)
    for columns in (200, 72):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert max(map(len, str(report).splitlines())) <= columns and "weight_decay=0.0001" in str(report)
        assert ("train_loss" in str(report)) == (columns == 200)


def test_more_variants_widen_each_interval_and_keep_their_colours_apart():
    options = {"epochs": 3, "callbacks": [EarlyStopping()]}
    one, eight = (compare(build, noise(), 0.2, {"lr": np.arange(1, count + 1) / 100}, **options) for count in (1, 8))
    margins = [report.rows[1]["change_high"] - report.rows[1]["change"] for report in (one, eight)]
    assert one.rows[1]["change"] == eight.rows[1]["change"] and margins[1] > 1.35 * margins[0]
    assert len({line.get_color() for line in eight.plot(path="nine.png").axes[0].lines}) == 9


def test_labels_grids_batch_sizes_and_a_metric_to_judge_by():
    vary = {"lr": [0.01, 0.02], "batch_size": [8, "full"], "both": {"dropout": 0.1, "lr": 0.02}}
    vary["one output"] = lambda: classifier("bce_with_logits", 1)
    baseline = lambda: classifier(lr=1e-4)  # noqa: E731
    report = compare(
        baseline, people(), 0.2, vary, seeds=10, grid=True, monitor="val_auroc", epochs=8, callbacks=[EarlyStopping()]
    )
    grid = [f"lr={lr}, batch_size={size}" for lr in (0.01, 0.02) for size in (8, "full")]
    assert list(report.histories) == ["baseline", *grid, "both", "one output"]
    best = max(report.rows, key=lambda row: row["val_auroc"])
    assert best["variant"] == report.best_variant and best["verdict"] == "better" and best["change"] > 0
    assert report.best.scores["auroc"].mean == pytest.approx(best["val_auroc"])
    assert (report.best.predict_classes(people(seed=1)[0]) == people(seed=1)[1]).mean() > 0.85


def test_losses_on_other_scales_are_not_compared():
    X, y = noise()
    scaled = lambda: fitkit.Model(lazy(1), "cpu", preprocess=True).compile("sgd", "mse")  # noqa: E731
    report = compare(build, (X, y + 3), 0.2, {"scaled": scaled}, epochs=3, seeds=2)
    assert math.isnan(report.rows[1]["change"]) and "another scale" in str(report)


def test_only_the_best_models_are_kept():
    def count():
        gc.collect()
        return sum(type(each) is fitkit.Model for each in gc.get_objects())

    before = count()
    report = compare(classifier, people(), 0.2, {"lr": [0.02, 0.03, 0.04]}, epochs=2)
    assert count() - before == len(report.best.models) == 5 and "auroc" in report.best.scores
    assert pickle.loads(pickle.dumps(report)).rows == report.rows


def test_data_that_cannot_be_split_says_what_the_stopper_saw():
    train = DataLoader(data := TensorDataset(*noise()), 20, sampler=list(range(len(data))))
    options = {"val": noise(seed=1), "vary": {"lr": [0.01]}, "seeds": 2, "epochs": 2}
    assert list(compare(build, train, **options).histories) == ["baseline", "lr=0.01"]
    assert "too good" in str(compare(build, train, **options, callbacks=[EarlyStopping()]))


@pytest.mark.parametrize("fast", [True, False])
def test_variants_share_their_start_and_their_batches(fast, capsys):
    fits = []

    def watched():
        fitted, seen = build(), []
        fits.append((fitted.module[0].weight.tolist(), seen))
        return fitted.compile("sgd", "mse", fast=fast, augment=lambda batch: seen.extend(batch.y.tolist()) or batch)

    before = torch.get_rng_state()
    compare(watched, noise(), 0.2, {"dropout": [0.5]}, seeds=2, epochs=3, callbacks=[EarlyStopping()], verbose=0)
    first, second, first_varied, second_varied = fits[-4:]
    assert first == first_varied and second == second_varied and first[0] != second[0] and first[1] != second[1]
    assert torch.equal(torch.get_rng_state(), before) and not capsys.readouterr().out


def test_progress_counts_the_fits(capsys):
    cross_validate(build, noise(), 2, epochs=1, verbose=2)
    assert "cross_validate: fit 2/2\n" in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_jobs_change_no_result(backend):
    options = {"vary": {"dropout": [0.5]}, "seeds": 2, "epochs": 5, "callbacks": [EarlyStopping()]}
    with joblib.parallel_config(backend):
        side_by_side = compare(classifier, people(), 0.2, jobs=2, **options)
    in_turn = compare(classifier, people(), 0.2, **options)
    assert (side_by_side.rows, side_by_side.histories) == (in_turn.rows, in_turn.histories)
    assert side_by_side.best.scores == in_turn.best.scores


def test_jobs_do_not_reuse_workers_whose_threads_spin(monkeypatch):
    """Two such workers on two cores take several times as long as one process."""
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert joblib.Parallel(2)(joblib.delayed(os.getenv)("OMP_WAIT_POLICY") for _ in range(2)) == [None, None]
    noting = fitkit.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(sleeps="OMP_WAIT_POLICY" in os.environ))
    result = cross_validate(build, noise(), 2, epochs=1, jobs=2, callbacks=[noting])
    assert [history["sleeps"] for history in result.histories] == [[True], [True]]


@pytest.mark.parametrize("case", [("classification", 100, False), ("regression", 100, True)])
def test_intervals_hold_the_truth_of_a_fresh_sample(case):
    outcomes = [outcome for seed in range(12) for outcome in calibration.outcomes(*case, seed, epochs=30)]
    assert np.mean([each.holds for each in outcomes]) >= 0.9 and not any(each.is_wrong for each in outcomes)
    assert any(each.is_found for each in outcomes)


def test_one_seed_gives_no_verdict():
    row = compare(classifier, people(), 0.2, {"lr": [0.02]}, seeds=1, epochs=5).rows[1]
    assert (row["verdict"], row["change_high"]) == ("unclear", math.inf) and np.isfinite(row["change"])


@pytest.mark.parametrize(
    ("make", "vary", "options", "message"),
    [
        (build, {"label_smoothing": [0.1]}, {}, "cannot be set"),
        (build, {"width": [3]}, {}, "not a setting"),
        (build, {"lr": [0.1, 0.1]}, {}, "different values"),
        (build, {"baseline": {"lr": 0.1}}, {}, "is taken"),
        (build, {"batch_size": [0]}, {}, "batch_size"),
        (build, {"lr": [0.1]}, {"monitor": "val_auroc"}, "monitor must be one of"),
        (build, {"lr": [0.1]}, {"groups": [0, 1]}, "same number of rows"),
        (build, {"lr": [0.1]}, {"callbacks": [fitkit.Checkpoint("run.pt", resume=True)]}, "Checkpoint"),
        (build, {"lr": [0.5]}, {"callbacks": [fitkit.Schedule(lr={1: 0.1})]}, "Schedule"),
        (lambda shared=build(): copy.copy(shared), {"lr": [0.1]}, {}, "new module"),  # noqa: B008
        (lambda shared=nn.Dropout(0.0): model(network().append(shared)), {"dropout": [0.5]}, {}, "deepcopy"),  # noqa: B008
        (network, {"lr": [0.1]}, {}, "compiled Model"),
    ],
)
def test_compare_refuses(make, vary, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(make, noise(), 0.2, vary, epochs=1, **options)


def test_epochs_must_be_given():
    with pytest.raises(TypeError, match="compare needs epochs"):
        compare(build, noise(), 0.2, {"dropout": [0.5]})


def test_a_fold_that_diverges_gives_no_score():
    with pytest.raises(FloatingPointError, match="fit 1 of 5"):
        cross_validate(lambda: build().set(lr=1000.0), noise(), epochs=20)


def test_diagnose_names_unscaled_columns_and_the_better_mean():
    X, y = noise(200)
    frame = pd.DataFrame(X.numpy()).rename(columns={3: "income"})
    frame["income"] *= 3000
    history = fit(build().compile("adam", "mse"), (frame, y + 5), 0.2, 10)
    history.save("history.json")
    message = str(fitkit.History.load("history.json").diagnose())
    spread = (fitkit.split((X, y), 0.2)[1][1]).var(correction=0)
    assert "column 'income' of x" in message and "preprocess=True" in message and "Try more" not in message
    assert f"the mean of the targets would do better, with a loss of {spread:.4g}" in message
    sound = str(fit(model(lr=0.01), classes(200), 0.2, 10).diagnose())
    assert "would do better" not in sound and "preprocess" not in sound


@pytest.mark.parametrize("form", ["shuffled loader", "loader", "batches"])
def test_a_stopper_watches_rows_that_are_set_aside_from_a_loader(form):
    (X, y), val, fits = noise(100), noise(40, seed=1), []
    train = batches(X, y, size=10) if form == "batches" else DataLoader(TensorDataset(X, y), 10, form != "loader")

    class Spy(fitkit.Callback):
        def on_train_begin(self, logs):
            fit = self.model.fit_state
            fits.append(
                [{v for batch in part for v in batch.y.tolist()} for part in (fit.train_batches(), fit.val_data)]
            )

    report = compare(build, train, val, {"lr": [0.01]}, seeds=2, epochs=2, callbacks=[EarlyStopping(), Spy()])
    assert len(fits) == 4 and "too good" not in str(report)
    for trained, watched in fits:
        assert len(watched) == 20 and trained | watched == set(y.tolist()) and not trained & watched


def test_underfitting_is_judged_on_the_output_that_is_monitored():
    X, y = classes(200)

    def two_heads():
        net = with_forward(lambda self, x: {"kind": self.b(x), "price": self.a(x)[:, 0]})
        return model(net, loss={"kind": "cross_entropy", "price": "mse"}, lr=1e-4, metrics={"kind": ["accuracy"]})

    data, options = (X, {"kind": y, "price": 200 + X[:, 0]}), {"vary": {"lr": [0.05]}, "epochs": 5}
    assert compare(two_heads, data, 0.2, monitor="val_accuracy/kind", **options).best_variant == "lr=0.05"
    assert compare(two_heads, data, 0.2, **options).rows[1]["verdict"] == "underfits"
