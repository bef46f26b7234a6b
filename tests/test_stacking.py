"""Fits that train together, against the same fits run one by one."""

import copy
import gc
import os
import random
import re
import signal
from collections import Counter
from itertools import cycle
from unittest import mock

import fuzz_stacks
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from support import assert_same_weights, classes, fit, model, network, with_forward
from test_preprocessing import TwoHeads, people
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fitkit
from fitkit.accel.guards import Guards
from fitkit.accel.recorder import Recorder
from fitkit.accel.stacking import groups, step, template, totals
from fitkit.accel.stacking.member import Member
from fitkit.accel.stacking.stack import Stack
from fitkit.accel.stacking.view import View
from fitkit.accel.stacking.weights import Weights
from fitkit.accel.step import FastStep
from fitkit.config.fit_config import FitConfig
from fitkit.objectives.scores import NAMED
from fitkit.sklearn import Classifier

DATA = classes(103)  # five folds of unequal size
OPTIONS = {"epochs": 8, "batch_size": 16, "verbose": 0}
INDEXING = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index": lambda table, index: table[index],
    "index_select": lambda table, index: table.index_select(0, index),
    "index_fill": lambda table, index: table.index_fill(0, index, 9),
    "index_fill with a tensor": lambda table, index: table.index_fill(0, index, table[0, 0]),
    "index_add": lambda table, index: table.index_add(0, index, table[:2]),
    "index_copy": lambda table, index: table.index_copy(0, index, table[:2]),
    "index_put": lambda table, index: table.index_put((index,), table[:2], accumulate=True),
    "gather": lambda table, index: table.gather(0, index[:, None]),
    "scatter": lambda table, index: table.scatter(0, index[:, None], 1),
    "nll_loss": lambda table, index: F.nll_loss(table.T[:2], index, table[:, 0]),
}


@pytest.fixture(autouse=True)
def even_short_fits_are_stacked(monkeypatch):
    monkeypatch.setattr(groups, "FEWEST_STEPS", 0)


@pytest.fixture
def stacks(monkeypatch):
    """For each epoch that a stack trains: its rows, its live members, and the rows of data that it holds."""
    seen, train = [], Stack.train_epoch

    def spy(stack):
        seen.append((len(stack.members), len(stack.live), len(stack.passes[0]._columns[0])))
        return train(stack)

    monkeypatch.setattr(Stack, "train_epoch", spy)
    return seen


def layers(width=8, batch_norm=False):
    middle = [nn.BatchNorm1d(width)] * batch_norm
    return nn.Sequential(nn.Linear(5, width, not batch_norm), *middle, nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 3))


def both_ways(run, make):
    """The fitted models of an experiment, which must not depend on whether they were stacked."""
    found = []
    for fewest in (groups.FEWEST_MEMBERS, 10**6):
        built = []
        with mock.patch.object(groups, "FEWEST_MEMBERS", fewest):
            result = run(lambda *a: built.append(make(*a)) or built[-1])  # noqa: B023
        found.append((result, [each for each in built if each.history]))
    (result, together), (plain, alone) = found
    assert str(plain.explain()).startswith("0 of")
    for ours, theirs in zip(together, alone, strict=True):
        assert ours.history.stop_reason == theirs.history.stop_reason
        frames = (each.history.to_pandas().astype(float) for each in (ours, theirs))
        pd.testing.assert_frame_equal(*frames, rtol=1e-3, atol=1e-5)
        assert_same_weights(ours, theirs, tolerance=2e-4)
    return result, together, alone


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_every_setting_is_an_axis(optimizer, batch_norm):
    vary = {"lr": [0.02], "weight_decay": [0.1], "momentum": [0.5], "dropout": [0.5, 0], "l1": [0.01, 0.001]}
    vary |= {"max_weight_norm": [0.5], "label_smoothing": [0.1, 0.3], "batch_size": [12]}
    report, together, _ = both_ways(
        lambda make: fitkit.compare(make, DATA, 0.2, vary, **OPTIONS),
        lambda: model(layers(8, batch_norm).double(), optimizer, lr=0.01, no_decay=["bias"], metrics=["accuracy"]),
    )
    assert str(report.explain()) == f"{len(together)} of {len(together)} fits trained together, in stacks."


@pytest.mark.parametrize(
    "callback",
    [
        fitkit.Schedule(lr=fitkit.cosine(0.05, 0.001), weight_decay={4: 0.1}),
        fitkit.Schedule(dropout={4: 0.5}, l1={6: 0.01}),
        fitkit.ReduceLROnPlateau(patience=1, min_delta=0.05),
        fitkit.WeightNormLogger(),
        fitkit.Evaluate(other=classes(30, seed=1)),
        fitkit.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(a=random.random(), b=np.random.rand())),
    ],
)
def test_each_member_has_its_own_callbacks(callback):
    result, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, callbacks=[callback], **OPTIONS),
        lambda: model(layers(), lr=0.03),
    )
    assert str(result.explain()).startswith("5 of 5")


def test_raw_tables_with_class_weights_and_with_two_heads():
    frame, labels = people(123)

    def make(net, *arguments, **options):
        return fitkit.Model(net, "cpu", preprocess=True).compile("adam", *arguments, lr=0.01, **options)

    weighted, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, (frame, labels), class_weight={"bad": 3}, **OPTIONS),
        lambda: make(
            nn.Sequential(nn.LazyLinear(8), nn.Dropout(), nn.Linear(8, 2)), "cross_entropy", metrics=["auroc"]
        ),
    )
    targets = pd.DataFrame({"status": labels, "price": frame.age * 1000.0})
    heads, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, (frame, targets), **OPTIONS),
        lambda: make(TwoHeads(), {"status": "cross_entropy", "price": "mse"}, metrics={"price": ["mae"]}),
    )
    assert all(str(each.explain()).startswith("5 of 5") for each in (weighted, heads))


def test_a_member_ends_as_an_ordinary_model(tmp_path):
    _, together, alone = both_ways(lambda make: fitkit.cross_validate(make, DATA, **OPTIONS), lambda: model(layers()))
    before = copy.deepcopy(together[1].module)
    assert "8 of 8 epochs, in a stack of 5" in str(together[0].explain())
    for each in (together[0], alone[0]):
        each.save(tmp_path / "model.pt")
        fit(each.load(tmp_path / "model.pt"), DATA, None, 3, seed=1)
        assert all(p.untyped_storage().resizable() for p in each.module.parameters())
    assert_same_weights(together[0], alone[0])
    assert_same_weights(together[1].module, before, exactly=True)


@pytest.mark.parametrize(("first", "steps"), [(lambda: nn.Linear(5, 5), 1), (lambda: nn.LazyLinear(5), 2)])
def test_a_member_takes_only_its_first_step_alone(first, steps, monkeypatch):
    """Even where its first validation comes late. A lazy layer takes one more step to make its weights."""
    metrics = ["accuracy", lambda output, y: output[:, 0] @ torch.arange(1.0, len(y) + 1)]
    batches, backward = [], FastStep.backward
    monkeypatch.setattr(FastStep, "backward", lambda step, micro: batches.append(step) or backward(step, micro))
    both_ways(
        lambda make: batches.append(None) or fitkit.compare(make, DATA, 0.2, {"lr": [0.1]}, val_every=4, **OPTIONS),
        lambda: model(nn.Sequential(first(), layers()), metrics=metrics),
    )
    assert list(Counter(batches[1 : batches.index(None, 1)]).values()) == [steps] * 15


def test_a_hook_that_copies_the_weights_gets_only_its_own():
    sizes = []

    class Copying(fitkit.Callback):
        def on_epoch_end(self, epoch, logs):
            sizes.append(copy.deepcopy(self.model.module.state_dict())["0.bias"].untyped_storage().nbytes())

    result = fitkit.cross_validate(lambda: model(layers()), DATA, callbacks=[Copying()], **OPTIONS)
    assert str(result.explain()).startswith("5 of 5") and set(sizes) == {8 * 4}


class Restart(fitkit.Callback):
    def on_epoch_end(self, epoch, logs):
        for state in self.model.optimizer.state.values() if epoch == 3 else ():
            for value in state.values():
                value.zero_()


class KeepsViews(fitkit.Callback):
    def on_train_begin(self, logs):
        self.weight = self.model.module[0].weight.data

    def on_epoch_end(self, epoch, logs):
        logs["seen"] = float(self.weight.sum())
        self.weight[:, :2] = 0


@pytest.mark.parametrize("callback", [Restart(), KeepsViews()])
def test_a_hook_may_edit_the_count_of_steps_or_keep_a_view_of_the_weights(callback):
    result, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, callbacks=[callback], **OPTIONS),
        lambda: model(layers(), lr=0.03, max_weight_norm=1.0),
    )
    assert result.explain().startswith("5 of 5")


def test_the_fused_update_follows_an_edit_of_a_count_that_it_keeps_a_copy_of():
    torch.set_default_dtype(torch.float64)
    try:
        fast, plain = (model(network(), lr=0.03, fast=fast) for fast in (True, False))
        for each in (fast, plain):
            fit(each, DATA, None, 6, [Restart()], seed=0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_weights(fast, plain)


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)


def encodes(self, x):
    return self.b(self.d(self.c(x[..., None]))[..., 0])


def attends(self, x):
    steps = self.a(x)[:, None, :, None] * self.c.weight[:, 0]
    return self.b(F.scaled_dot_product_attention(steps, steps, steps).mean((1, 3)))


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: with_forward(attends, c=nn.Linear(1, 4)), 103),
        (lambda: with_forward(encodes, c=nn.Linear(1, 4), d=encoder()).double(), 103),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)), 103),
        (lambda: with_forward(lambda self, x: self.b(x - x.mean(0))), 243),  # 3 or 4 batches of validation
        (layers, 60_000),  # one large merged batch of it
    ],
)
def test_more_kinds_of_fit_are_stacked_in_silence(make, rows, capfd):
    options = OPTIONS | ({"epochs": 2, "batch_size": 512} if rows > 1000 else {})
    result, *_ = both_ways(lambda make: fitkit.cross_validate(make, classes(rows), **options), lambda: model(make()))
    assert result.explain().startswith("5 of 5") and capfd.readouterr() == ("", "")


def test_the_outputs_that_metrics_need_count_toward_the_size_of_a_group(stacks, monkeypatch):
    monkeypatch.setattr(groups, "MOST_BYTES", 10 << 20)
    X, y = classes(2000)
    fitkit.cross_validate(lambda: model(nn.Linear(5, 300), metrics=["accuracy"]), (X, y), seeds=2, epochs=2)
    assert {rows for rows, *_ in stacks} == {4}


def test_members_that_stop_early_leave_the_stack(stacks):
    options = OPTIONS | {"epochs": 200, "callbacks": [fitkit.EarlyStopping(patience=2)]}
    _, together, _ = both_ways(
        lambda make: fitkit.compare(make, DATA, 0.2, {"lr": [0.01, 0.03, 0.1]}, **options),
        lambda: model(layers().double(), lr=0.3),
    )
    assert len({len(each.history.epoch) for each in together}) > 5 and len({rows for rows, *_ in stacks}) > 1
    assert all(live >= min(0.6 * rows, rows - 8) for rows, live, _ in stacks)


@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_a_member_that_diverges_spoils_no_other(loss):
    def make():
        ending = [nn.Sigmoid()] * (loss == "bce")
        return model(nn.Sequential(nn.Linear(5, 1), *ending), "sgd", loss, lr=0.01)

    wild = {"wild": {"weight_decay": 1000.0}}
    data = DATA[0], (DATA[1] == 0).float()
    report, together, _ = both_ways(lambda make: fitkit.compare(make, data, 0.2, wild, **OPTIONS), make)
    assert report.diverged == {"baseline": 0, "wild": 5, "early stopping": 0}
    assert all(len(history.epoch) >= 1 for history in report.histories["wild"])
    assert all(parameter.isfinite().all() for each in together for parameter in each.module.parameters())


def test_a_fit_that_diverges_at_once_is_said_to():
    data, vary = (DATA[0], DATA[0][:, :1]), {"lr": [1e15]}
    report = fitkit.compare(lambda: model(nn.Linear(5, 1), "sgd", "mse", lr=0.01), data, 0.2, vary, **OPTIONS)
    assert "ran alone: it diverged" in " ".join(report.explain().split())


def looks_up(self, x):
    return self.c(x[:, 0].long())


@pytest.mark.parametrize("wrong", [-1, 4])
def test_an_id_out_of_range_never_reaches_another_members_embeddings(wrong):
    """The first and the last member are sound, and the wrong id comes in a step that no real call checks."""
    models = [model(with_forward(looks_up, c=nn.Embedding(4, 3))) for _ in range(5)]
    ids, y = [torch.zeros(64, 1) for _ in models], DATA[1][:64]
    ids[2][-1] = wrong
    config = FitConfig(epochs=3, batch_size=16, shuffle=False, seed=0)
    openings = (each.open_fit((own, y), None, config) for each, own in zip(models, ids, strict=True))
    with pytest.raises(IndexError, match="out of range"):
        groups.fit_together(openings, None, lambda done: None)


@pytest.mark.parametrize("operator", INDEXING)
@pytest.mark.parametrize("index", [2, 4, -1, -5])
def test_an_index_means_the_same_in_a_stack_as_alone(operator, index):
    tables, indexes = torch.randn(3, 4, 3), torch.tensor([[0, 1], [1, index], [3, 0]])
    example = [tables[0].clone(), indexes[0].clone()]
    with Recorder(example, []) as recorder:
        result = [INDEXING[operator](*example)]
    sound = [tables, indexes.clamp(0, 3)]
    run = template.stacked([template.Template(recorder.finish(result), [])] * 3, sound, [], [], lambda found: found[0])
    try:
        expected = torch.stack(list(map(INDEXING[operator], tables, indexes)))
    except (IndexError, RuntimeError):
        with pytest.raises((IndexError, RuntimeError)):
            run(tables, indexes)
    else:
        torch.testing.assert_close(run(tables, indexes), expected)


def test_other_architectures_form_stacks_of_their_own(stacks):
    def run(make):
        vary = {"lr": [0.1], "wider": lambda: make(16), "normed": lambda: make(8, True)}
        return fitkit.compare(make, DATA, 0.2, vary, callbacks=[fitkit.EarlyStopping(patience=9)], **OPTIONS)

    both_ways(run, lambda *options: model(layers(*options).double()))
    assert Counter(rows for rows, *_ in stacks) == {10: 8, 5: 16}


def test_many_members_run_in_groups_that_hold_each_folds_data_once(stacks, monkeypatch):
    monkeypatch.setattr(groups, "MOST_MEMBERS", 20)
    options = OPTIONS | {"epochs": 3, "callbacks": [fitkit.EarlyStopping()]}
    vary = {"lr": np.linspace(0.01, 0.1, 9).tolist()}
    report = fitkit.compare(lambda: model(layers()), classes(100), 0.2, vary, **options)
    assert sorted(set(stacks)) == [(10, 10, 5 * 64), (20, 20, 5 * 64)] and len(report.rows) == 10
    stacks.clear()
    monkeypatch.setattr(groups, "MOST_BYTES", 50_000)
    fitkit.compare(lambda: model(layers()), classes(100), 0.2, vary, **options)
    assert 4 <= max(rows for rows, *_ in stacks) < 10


def test_jobs_spread_the_stacks_with_the_same_results():
    def run(jobs):
        vary, options = {"dropout": [0.5], "lr": [0.1]}, OPTIONS | {"epochs": 40}
        return fitkit.compare(lambda: model(layers().double()), DATA, 0.2, vary, jobs=jobs, **options)

    one, two = run(1), run(2)
    assert not str(two.explain()).startswith("0 of")
    pd.testing.assert_frame_equal(one.to_pandas(), two.to_pandas(), rtol=1e-6)


def test_the_estimators_folds_train_together(stacks):
    X, y = (part.numpy() for part in DATA)
    found = Classifier(random_state=0, epochs=10).fit(X, y).predict_proba(X)
    with mock.patch.object(groups, "FEWEST_MEMBERS", 99):
        np.testing.assert_allclose(found, Classifier(random_state=0, epochs=10).fit(X, y).predict_proba(X), atol=1e-4)
    assert stacks[0][0] == 5


@pytest.mark.parametrize("fast", [True, False])
def test_ctrl_c_keeps_the_fits_that_have_finished(fast):
    reasons = []

    class Timed(fitkit.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = logs["lr"] < 0.05 and epoch == 3
            if epoch == 6:
                os.kill(os.getpid(), signal.SIGINT)

        def on_train_end(self, logs):
            reasons.append(self.model.history.stop_reason)

    before = torch.get_rng_state(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as caught:
        fitkit.compare(
            lambda: model(layers(), fast=fast), DATA, 0.2, {"lr": [0.01, 0.1]}, callbacks=[Timed()], **OPTIONS
        )
    assert [row["variant"] for row in caught.value.report.rows] == ["baseline", "lr=0.01", "early stopping"]
    assert caught.value.report.best.predict(DATA[0]).shape == (103, 3)
    assert Counter(reasons) == {"callback": 15, "interrupted": 5 if fast else 1}
    assert torch.equal(before[0], torch.get_rng_state()) and torch.is_grad_enabled()
    assert before[1:] == (torch.get_num_threads(), signal.getsignal(signal.SIGINT))


def test_ctrl_c_in_cross_validate_keeps_the_models():
    ended = []

    def end(logs):
        ended.append(logs)
        if len(ended) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        fitkit.cross_validate(model, DATA, callbacks=[fitkit.LambdaCallback(on_train_end=end)], **OPTIONS)
    assert [len(each.history.epoch) for each in caught.value.models] == [8, 8]


def test_ctrl_c_while_a_fit_is_being_opened_still_ends_that_fit(monkeypatch):
    begun, ended, resume = [], [], Member.resume

    def interrupted(member, has_trained):
        resume(member, has_trained)
        if len(begun) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Member, "resume", interrupted)
    noting = fitkit.LambdaCallback(on_train_begin=lambda _: begun.append(1), on_train_end=lambda _: ended.append(1))
    with pytest.raises(KeyboardInterrupt) as caught:
        fitkit.cross_validate(model, DATA, callbacks=[noting], **OPTIONS)
    assert len(ended) == 3 and caught.value.models == []


class OwnFit(fitkit.Model):
    def fit(self, *arguments, **options):
        return super().fit(*arguments, **options)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.calls = torch.ones(())

    def forward(self, x):
        return super().forward(x / self.calls.add_(1))


EVER_CHANGING = fitkit.Schedule(dropout=fitkit.linear(0.1, 0.5))
LARGE = torch.zeros(100_000, 5)


def prints(self, x):
    print(end="")
    return self.b(x)


def blanks_a_column(self, x):
    x[:, 0] = 0
    return self.b(x)


def with_a_step_hook():
    fitted = model(layers())
    fitted.optimizer.register_step_post_hook(lambda *_: None)
    return fitted


def with_transposed_weights():
    net = nn.Linear(5, 3)
    net.weight.data = net.weight.data.T.contiguous().T
    return model(net)


def with_buffers_in_one_memory():
    first, second = map(nn.Buffer, torch.rand(2, 5))
    return model(with_forward(lambda self, x: self.b(x * self.c + self.d), c=first, d=second))


class OwnResults(fitkit.Model):
    """Its outputs are whatever `view` makes of the module's."""

    def __init__(self, view):
        super().__init__(layers(), "cpu")
        self.view = view

    def compute_loss(self, batch):
        output = self.module(batch.x)
        return {"loss": F.cross_entropy(output, batch.y), **self.view(output, batch.y)}


def flattened(output, y):
    return {"output": output.repeat(2, 1), "target": y.repeat(2)}


def wider_if_short(output, y):
    return {"output": output if len(y) == 16 else output.double()}


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: model(with_forward(prints)), {}, r"uses print\s+\(.*test_stacking.py, line"),
        (lambda: model(with_forward(lambda s, x: s.b(x + torch.randn_like(x)))), {}, "other random numbers"),
        (lambda: model(with_forward(lambda s, x: s.b(x if x.max() < 99 else -x))), {}, "value of a tensor"),
        (lambda: model(with_forward(lambda s, x: s.c(x[..., None])[..., 0], c=nn.Conv1d(5, 3, 1))), {}, "convolutions"),
        (
            lambda: model(with_forward(lambda s, x: s.c(x[:, None])[0][:, 0], c=nn.LSTM(5, 3, batch_first=True))),
            {},
            "vmap",
        ),
        (lambda: model(layers(40_000)), {}, "so large"),
        (lambda: model(with_forward(lambda s, x: s.b(x + LARGE[0]))), {}, "so large"),
        (lambda: model(with_forward(lambda s, x: s.b(s.a(x) if len(x) == 16 else x))), {}, "only some batches"),
        (lambda: model(with_forward(lambda s, x: s.b(x + s.c), c=nn.Buffer(torch.ones(5).bfloat16()))), {}, "bfloat16"),
        (lambda: model(Counting()), {"data": classes(100)}, "writes to a"),
        (with_a_step_hook, {}, "the optimizer has hooks"),
        (with_transposed_weights, {}, "contiguous weights"),
        (with_buffers_in_one_memory, {}, "share their memory"),
        (lambda: model(with_forward(lambda s, x: s.b(x / x.max().item()))), {}, "from the values of a tensor"),
        (lambda: model(with_forward(blanks_a_column)), {}, "a change to its input"),
        (lambda: OwnResults(flattened).compile("adam", metrics=["accuracy"]), {}, "one entry for each row"),
        (lambda: OwnResults(wider_if_short).compile("adam", metrics=["accuracy"]), {}, "differ in form"),
        (lambda: model(layers(), "nadam"), {}, "exactly SGD"),
        (lambda: model(layers(), scheduler="one_cycle"), {}, "each batch"),
        (lambda: model(layers(), accumulate=2), {}, "accumulate"),
        (lambda: model(layers(), fast=False), {}, "fast=False"),
        (lambda: model(layers(), metrics=[fitkit.per_batch(F.cross_entropy)]), {}, "a metric"),
        (lambda: OwnFit(layers(), "cpu").compile("adam", "cross_entropy"), {}, "overrides fit"),
        (lambda: model(layers()), {"folds": 2}, "too few"),
        (lambda: model(layers()), {"data": TensorDataset(*DATA)}, "arrays"),
        (lambda: model(layers()), {"verbose": 2}, "shows its own"),
        (lambda: model(layers()), {"callbacks": EVER_CHANGING, "batch_size": 99}, "kept changing"),
    ],
)
def test_what_cannot_be_stacked_runs_alone_and_says_why(make, options, reason):
    result, together, alone = both_ways(
        lambda make: fitkit.cross_validate(make, **{"data": DATA, **OPTIONS, **options}), make
    )
    assert re.search(f"^0 of .* ran alone: .*{reason}", " ".join(result.explain().split()))
    assert_same_weights(together[-1], alone[-1], exactly=True)


def test_fits_that_share_a_buffer_run_alone():
    shared = cycle([nn.Buffer(torch.ones(5)), nn.Buffer(torch.ones(5))])  # two builds in a row share nothing
    result, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, **OPTIONS),
        lambda: model(with_forward(lambda self, x: self.b(x * self.c), c=next(shared))),
    )
    assert "3 fits ran alone: it shares a trained parameter or a buffer" in result.explain()


def test_parameters_with_different_counts_of_steps_leave_the_stack():
    class Restarting(fitkit.Callback):
        def on_epoch_end(self, epoch, logs):
            if epoch == 3:
                del self.model.optimizer.state[self.model.module[0].bias]

    _, together, _ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, callbacks=[Restarting()], **OPTIONS), lambda: model(layers())
    )
    assert re.match("3 of 8 epochs.*different numbers of updates", together[0].explain().shortcuts[0].note)


def test_a_fit_that_keeps_changing_is_not_stacked_again_and_again():
    _, together, _ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, callbacks=[EVER_CHANGING], **OPTIONS | {"epochs": 18}),
        lambda: model(layers().double()),
    )
    assert re.match("6 of 18 epochs.*; then .*keeps changing", together[0].explain().shortcuts[0].note)


@pytest.mark.parametrize("setting", ["dropout", "l1", "label_smoothing"])
def test_longer_epochs_are_stacked_under_a_schedule_that_changes_the_step_in_each(setting, monkeypatch):
    kept, of = [], step.Templates.of
    monkeypatch.setattr(step.Templates, "of", lambda self, *given: kept.append(len(self._made)) or of(self, *given))
    options = OPTIONS | {
        "epochs": 12,
        "batch_size": 5,
        "callbacks": fitkit.Schedule(**{setting: fitkit.linear(0.05, 0.2)}),
    }
    _, together, _ = both_ways(
        lambda make: fitkit.cross_validate(make, classes(100), **options), lambda: model(layers().double())
    )
    assert together[0].explain().shortcuts[0].note == "12 of 12 epochs, in a stack of 5"
    assert max(kept) < 5


def test_fits_whose_operations_differ_only_in_the_last_batch_run_alone():
    def make(power=1):
        return model(with_forward(lambda s, x: s.b(x if len(x) == 16 else x**s.power), power=power))

    report, *_ = both_ways(
        lambda make: fitkit.compare(make, classes(95), 0.2, {"cubed": lambda: make(3)}, **OPTIONS), make
    )
    assert "'baseline', 'cubed' ran alone: its operations differ" in report.explain()


def test_validation_that_cannot_be_stacked_is_left_to_each_fit():
    def forward(self, x):
        return self.b(x if self.training else x / x.max().item())

    result, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, **OPTIONS), lambda: model(with_forward(forward))
    )
    assert result.explain().startswith("5 of 5")


def test_large_data_is_not_copied_into_a_stack(monkeypatch):
    monkeypatch.setattr(View, "data", None)
    X = sparse.random(200, 100_000, 1e-4, "csr", np.float32, 0)
    result = fitkit.cross_validate(lambda: model(nn.Linear(100_000, 1), loss="mse"), (X, np.ones(200)), epochs=2)
    assert "data is too large" in result.explain()


def test_a_hook_that_clears_the_gradients_and_an_empty_buffer_are_no_obstacle():
    class Clearing(fitkit.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.module.zero_grad()

    result, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, callbacks=[Clearing()], **OPTIONS),
        lambda: model(with_forward(lambda self, x: self.b(x), empty=nn.Buffer(torch.empty(0)))),
    )
    assert result.explain().startswith("5 of 5")


@pytest.mark.parametrize(
    "mask",
    [
        lambda: torch.tensor([0, 0, -torch.inf, 0, 0]),
        lambda: torch.tensor([0, 1, 1, 0, 0]) * torch.finfo().min,  # whose sum overflows
        lambda: torch.ones(1).expand(5),
    ],
    ids=["infinite", "huge", "expanded"],
)
def test_a_buffer_may_be_an_attention_mask_or_an_expanded_tensor(mask):
    result, *_ = both_ways(
        lambda make: fitkit.cross_validate(make, DATA, **OPTIONS),
        lambda: model(with_forward(lambda self, x: self.b((x + self.mask).softmax(1)), mask=nn.Buffer(mask()))),
    )
    assert result.explain().startswith("5 of 5")


@pytest.mark.parametrize("width", [8, 40_000])
def test_finished_fits_are_freed_without_the_collector(width):
    gc.collect()
    gc.disable()
    try:
        fitkit.cross_validate(lambda: model(layers(width)), DATA, **OPTIONS | {"epochs": 3})
        assert not [each for each in gc.get_objects() if type(each) in (Member, Stack)]
    finally:
        gc.enable()


def test_an_estimator_refuses_one_module_for_all_folds():
    net = layers()
    with pytest.raises(ValueError, match="new module each time"):
        Classifier(lambda *sizes: net).fit(*(part.numpy() for part in DATA))


def test_a_stack_that_differs_from_a_real_call_is_given_up(monkeypatch):
    monkeypatch.setattr(Guards, "outline", lambda self: None)
    report, *_ = both_ways(
        lambda make: fitkit.compare(make, DATA, 0.2, {"l1": [0.1]}, **OPTIONS), lambda: model(layers(), l1=0.001)
    )
    assert "differed from a real call" in " ".join(report.explain().split())


def test_the_bar_moves_while_a_stack_trains():
    shown = []
    openings = [fuzz_stacks.World(3, member).opening() for member in range(6)]
    groups.fit_together(iter(openings), None, shown.append)
    assert shown[0] == pytest.approx(6 * 2 / 9, abs=0.7) and len(shown) > 3


def test_random_fits_in_a_stack_equal_the_same_fits_alone():
    stacked, fired = zip(*map(fuzz_stacks.check, range(20)), strict=True)
    assert sum(stacked) > 80 and len(sum(fired, Counter())) > 5


FAULTS = {
    "options stay as they were": (Weights, "follow_options", lambda self, live: None),
    "steps are not counted": (Weights, "count", lambda self, steps: None),
    "all members share one recording": (Guards, "outline", lambda self: None),
    "no change is noticed": (Member, "_is_unchanged", lambda self: self._known is not None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    """The checks against real calls are off, so only the comparison with the fit alone can notice."""
    monkeypatch.setattr(*FAULTS[fault])
    monkeypatch.setattr(step, "_is_close", lambda *pair: True)
    with pytest.raises(AssertionError, match="not close"):
        for seed in range(30):
            fuzz_stacks.check(seed)


@pytest.mark.parametrize("kind", ["classes", "binary", "values", "ignored", "two heads"])
def test_named_metrics_are_taken_together_or_else_by_each_member(kind, monkeypatch):
    X, y = DATA
    metrics = [name for name, definition in NAMED.items() if definition.needs_classes == (kind != "values")]
    loss, last = {"binary": "bce_with_logits", "values": "mse"}.get(kind, "cross_entropy"), nn.Identity
    if kind in ("binary", "values"):
        y = (X[:, :3] > 0).float() if kind == "binary" else X[:, :3]
    elif kind == "ignored":
        y, last = torch.stack([y, y.masked_fill(X[:, 0] > 0, -100)], 1), lambda: Twice(lambda x: torch.stack([x, x], 2))
    elif kind == "two heads":
        y, loss, last = (y, 2 - y), [loss, loss], lambda: Twice(lambda x: (x, -x))
    outcomes, scores = [], totals._scoring
    monkeypatch.setattr(totals, "_scoring", lambda *pair: outcomes.append(scores(*pair)) or outcomes[-1])
    report, *_ = both_ways(
        lambda make: fitkit.compare(make, (X, y), 0.2, {"lr": [0.02, 0.03]}, seeds=2, **OPTIONS),
        lambda: model(nn.Sequential(layers(), last()).double(), "adam", loss, metrics=metrics),
    )
    assert str(report.explain()).startswith("6 of 8")
    assert outcomes and all(outcomes) == (kind != "ignored")


class Twice(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join = join

    def forward(self, x):
        return self.join(x)
