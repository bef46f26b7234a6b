"""The script and the checkpoint agree, or the resume is refused by naming the difference."""

import random
import shutil
from pathlib import Path
from time import time
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import transformers
from support import (
    Interrupt,
    Script,
    assert_same_weights,
    batches,
    by_hand,
    classes,
    fit,
    model,
    network,
    python,
    with_forward,
)
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as lrs
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

import fitkit
from fitkit import Checkpoint, EarlyStopping, Schedule

X, y = DATA = classes(40)


def run(epochs, fitted=None, data=DATA, val=None, callbacks=(), strict=True, **options):
    callbacks = [Checkpoint("run.pt", resume=True, strict=strict), *callbacks]
    return fit(fitted or model(), data, val, epochs, callbacks, **options)


class Stored(Dataset):
    def __init__(self, rows):
        self.x, self.y, self.reads, self.noise = X[rows], y[rows].tolist(), 0, np.random.default_rng()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        self.reads += 1
        return self.x[row] + self.noise.normal() + random.random(), self.y[row]


class Computed(Dataset):
    """It holds no array, and its transform is random."""

    def __init__(self, rows):
        self.start = int(rows[0])

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return X[self.start + row] + torch.rand(1), y[self.start + row]


class InDict(Dataset):
    def __init__(self, rows):
        self.parts = {"x": X[rows], "y": y[rows]}

    def set_epoch(self, epoch):
        pass

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return self.parts["x"][row], self.parts["y"][row]


class Flipped(Computed):
    """Its generator cannot be seeded from outside, and only its first label depends on the rows."""

    def __getitem__(self, row):
        return X[row].flip(0) if random.SystemRandom().random() < 0.5 else X[row], int(row == 0 and self.start > 0)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class Shuffling:
    def __init__(self, rows):
        self.x, self.y = X[rows], y[rows]

    def __iter__(self):
        order = torch.randperm(20)
        self.x, self.y = self.x[order], self.y[order]
        return iter(batches(self.x, self.y, size=8))


class OwnSampler(torch.utils.data.Sampler):
    def __init__(self, rows):
        self.chosen = random.SystemRandom().sample(rows.tolist(), len(rows))

    def __len__(self):
        return len(self.chosen)

    def __iter__(self):
        return iter(self.chosen)


def shifting(by):
    return lambda rows: (torch.stack([x for x, _ in rows]) + by, torch.stack([label for _, label in rows]))


FORMS = {
    "tensors in a dict": InDict,
    "one label": Flipped,
    "wrapped loader": lambda rows: Wrapper(DataLoader(TensorDataset(X[rows], y[rows]), 8)),
    "own loader": Shuffling,
    "own sampler": lambda rows: DataLoader(TensorDataset(X, y), 8, sampler=OwnSampler(rows)),
    "shuffle": lambda rows: DataLoader(TensorDataset(X, y), 8, shuffle=bool(rows[0])),
    "any collate_fn": lambda rows: DataLoader(TensorDataset(X, y), 8, collate_fn=shifting(1) if rows[0] else None),
    "collate_fn": lambda rows: DataLoader(TensorDataset(X, y), 8, collate_fn=shifting(rows[0])),
    "transform": lambda rows: datasets.Dataset.from_dict({"input": X.tolist(), "label": y.tolist()}).with_transform(
        lambda part: {"input": torch.tensor(part["input"]) + rows[0], "label": part["label"]}
    ),
    "tensors": lambda rows: (X[rows], y[rows]),
    "only the inputs": lambda rows: (X[rows].numpy(), y[:20]),
    "only the labels": lambda rows: (X[:20], y[rows].tolist()),
    "only the weights": lambda rows: fitkit.Batch(X[:20], y[:20], rows),
    "pandas": lambda rows: (pd.DataFrame(X[rows].numpy()), y[:20]),
    "polars": lambda rows: (pl.DataFrame(X[rows].numpy()), y[:20]),
    "tensor dataset": lambda rows: TensorDataset(X[rows], y[rows]),
    "subset": lambda rows: Subset(Stored(slice(None)), rows.tolist()),
    "sampler": lambda rows: DataLoader(TensorDataset(X, y), 8, sampler=SubsetRandomSampler(rows)),
    "joined": lambda rows: ConcatDataset([Stored(slice(None)), Stored(rows)]),
    "batches": lambda rows: batches(X[rows], y[rows], size=8),
    "dicts": lambda rows: [{"input": X[row].tolist(), "label": int(y[row])} for row in rows],
    "hugging face": lambda rows: datasets.Dataset.from_dict({"input": X.tolist(), "label": y.tolist()}).select(rows),
    "stored": Stored,
    "computed": Computed,
}


@pytest.mark.parametrize("part", ["training", "validation"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_same_data_resumes_and_another_fold_is_refused(form, part):
    def fold(start, epochs):
        data = form(torch.arange(start, start + 20))
        return run(epochs, model(), *((data, None) if part == "training" else (DATA, data)))

    fold(0, 1)
    assert fold(0, 2).epoch == [1, 2]
    with pytest.raises(ValueError, match=f"the {part} data: other values.*strict=False"):
        fold(20, 2)


def test_a_large_array_is_known_by_its_labels_and_a_sample_of_its_rows():
    large, labels = np.ones((5000, 2000), dtype=np.float32), np.arange(5000) % 3
    run(1, model(network(inputs=2000)), (large, labels), batch_size=1000)
    for data in [(large * 2, labels), (large, np.where(np.arange(5000) == 1234, 0, labels))]:
        with pytest.raises(ValueError, match="the training data"):
            run(1, model(network(inputs=2000)), data, batch_size=1000)


def test_without_a_checkpoint_no_row_is_read_for_a_fingerprint():
    fit(model(), data := Stored(slice(None)))
    assert data.reads == 40


def scaled(factor):
    return lambda output, target: factor * F.cross_entropy(output, target)


class Focal(nn.Module):
    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def forward(self, output, target):
        return (F.cross_entropy(output, target, reduction="none") ** self.gamma).mean()


def strided(stride):
    return nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 3, 2, stride), nn.AdaptiveAvgPool1d(1), nn.Flatten())


def with_activation(is_relu):
    forward = (lambda self, x: self[1](self[0](x).relu())) if is_relu else lambda self, x: self[1](self[0](x).tanh())
    return type("Net", (nn.Sequential,), {"forward": forward})(nn.Linear(5, 5), nn.Linear(5, 3))


def sequential(milestone):
    return lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.MultiStepLR(o, [1, milestone])], [3])


CHANGES = {
    "the loss: <lambda>": lambda first: (model(loss=(lambda o, y: o.sum()) if first else lambda o, y: o.mean()), []),
    "factor=1 there.*factor=2 here": lambda first: (model(loss=scaled(1 if first else 2)), []),
    "gamma=1 there": lambda first: (model(loss=Focal(1 if first else 2)), []),
    r"stride of 1: \(1,\) there, \(2,\) here": lambda first: (model(strided(1 if first else 2)), []),
    "the forward of Net": lambda first: (model(with_activation(first)), []),
    "the function augment": lambda first: (model(augment=(lambda b: b) if first else lambda b: b._replace(x=-b.x)), []),
    "Schedule of lr.*0.1.*there.*0.2": lambda first: (model(), [Schedule(lr={1: 0.1 if first else 0.2})]),
    "Schedule of l1": lambda first: (model(), [Schedule(l1=fitkit.cosine(0.1, 0 if first else 0.01))]),
    "Schedule of momentum": lambda first: (model(), [Schedule(momentum=lambda epoch: 0.5 if first else 0.1)]),
    "num_warmup_steps=0 there": lambda first: (
        model(scheduler=lambda o: transformers.get_linear_schedule_with_warmup(o, 0 if first else 2, 99)),
        [],
    ),
    "scheduler's part 2": lambda first: (model(scheduler=sequential(2 if first else 3)), []),
    "what is frozen: '0'": lambda first: (model().freeze("0") if first else model(), []),
    "optimizer: Adam there, SGD here": lambda first: (model(optimizer="adam" if first else "sgd"), []),
    "no_decay": lambda first: (model(weight_decay=0.1, no_decay=[] if first else ["bias"], scheduler="one_cycle"), []),
    "metrics": lambda first: (model(metrics=["f1" if first else "auroc"]), []),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_changed_script_is_refused_by_name_and_goes_on_if_not_strict(message, capsys):
    def train(first, epochs, strict=True):
        fitted, callbacks = CHANGES[message](first)
        return run(epochs, fitted, callbacks=callbacks, strict=strict)

    train(True, 1), train(True, 2)
    with pytest.raises(ValueError, match=message):
        train(False, 3)
    assert train(False, 3, strict=False).epoch == [1, 2, 3] and "under this script" in capsys.readouterr().out
    assert train(False, 4).stop_reason == "completed"


SCRIPT = """
import sys
from support import *
def loss(out, y):{comment}
    {name} = F.cross_entropy(out, y)

    return {name} * 2 if out.ndim in {{2, "two"}} else {name}
callbacks = [fitkit.Checkpoint(sys.argv[1], resume=True), fitkit.Schedule(lr=lambda epoch: 0.1 / epoch)]
model(loss=loss).fit(classes(), 0.2, int(sys.argv[2]), callbacks)
"""


def test_comments_local_names_and_the_place_of_the_script_change_nothing():
    Path("first.py").write_text(SCRIPT.format(comment="", name="value"))
    python("first.py", "here/run.pt", 1)
    shutil.move("here", "there")
    Path("there/second.py").write_text("# Moved.\n" + SCRIPT.format(comment="\n    # Twice as much.", name="mean"))
    assert "Resuming after epoch 1" in python("second.py", "run.pt", 2, cwd="there").stdout


def test_unfreezing_between_two_fits_is_refused_or_holds():
    fitted = model().freeze("0")
    run(3, fitted)
    with pytest.raises(ValueError, match="what is frozen"):
        run(6, fitted.unfreeze())
    run(6, fitted, strict=False)
    assert not fitted.module[0].weight.equal(network()[0].weight)


def test_a_new_rate_holds_and_all_else_goes_on(capsys):
    data, net = batches(X, y, size=10), network()
    halve = lambda optimizer: lrs.StepLR(optimizer, 1, 0.5)  # noqa: E731
    decay = [Schedule(weight_decay={2: 0.1})]
    run(2, model(lr=0.1, scheduler=halve), data, callbacks=decay)
    fitted = model(lr=0.01, scheduler=halve)
    history = run(4, fitted, data, callbacks=decay, strict=False)
    assert "lr: 0.1 there, 0.01 here" in capsys.readouterr().out
    optimizer = optim.Adam(net.parameters())
    for epoch, lr in enumerate([0.1, 0.05, 0.0025, 0.00125]):
        optimizer.param_groups[0].update(lr=lr, weight_decay=0.1 * (epoch > 0))
        by_hand(net, optimizer, data, 1)
    assert history["lr"] == pytest.approx([0.1, 0.05, 0.0025, 0.00125]) and fitted.settings["lr"] == 0.01
    assert_same_weights(fitted, net)


def test_a_rate_that_a_callback_lowered_outlasts_a_change_to_something_else():
    callbacks = [Script([1, 2, 3, 0, -1]), fitkit.ReduceLROnPlateau(patience=1)]
    run(3, model(network(0.1)), val=DATA, callbacks=callbacks)
    history = run(5, model(network(0.1), dropout=0.5), val=DATA, callbacks=callbacks, strict=False)
    assert history["lr"][3:] == pytest.approx([1e-5] * 2) and history["dropout"] == [0.1] * 3 + [0.5] * 2


def test_other_data_begins_the_epoch_again_and_is_judged_afresh():
    run(9, val=DATA, callbacks=[EarlyStopping()], batch_size=8, strict=False)
    run(12, val=DATA, callbacks=[EarlyStopping(), fitkit.TimeLimit(0)], batch_size=8)
    steps, other = [], (X[:30], y[:30].flip(0))
    callbacks = [EarlyStopping(), fitkit.LambdaCallback(on_optimizer_step=steps.append)]
    history = run(12, data=other, val=other, callbacks=callbacks, batch_size=10, strict=False)
    assert len(steps) == 9 and history.best_epoch == 12


@pytest.mark.parametrize("is_watched_at_first", [True, False])
def test_the_data_of_evaluate_is_compared_if_a_callback_monitors_it(is_watched_at_first):
    def train(epochs, labels, is_watched=True, **options):
        callbacks = [fitkit.Evaluate(test=(X, labels)), *[EarlyStopping("test_loss", patience=9)] * is_watched]
        return run(epochs, model(lr=0.1), callbacks=callbacks, **options)

    train(2, y, is_watched_at_first)
    with pytest.raises(ValueError, match=r"test_\* validation data: other values"):
        train(4, (y + 1) % 3)
    assert train(3, y).best_epoch == 3
    assert train(5, (y + 1) % 3, strict=False).best_epoch == 4


def test_the_data_of_evaluate_may_change_if_it_is_only_logged():
    for epochs in (1, 2):
        history = run(epochs, val=DATA, callbacks=[fitkit.Evaluate(noisy=(X + epochs, y)), EarlyStopping()])
    assert len(history["noisy_loss"]) == 2


def test_the_error_of_a_divergence_names_a_call_that_works():
    def train(lr, **options):
        blow_up = fitkit.LambdaCallback(
            on_epoch_begin=lambda epoch, _: epoch == 3 and lr == 0.1 and fitted.set(lr=1e30)
        )
        fitted = model(network(outputs=1), "sgd", "mse", lr=lr)
        return run(5, fitted, (X, X[:, 0]), callbacks=[blow_up], batch_size=8, **options)

    with pytest.raises(FloatingPointError, match=r"smaller lr.*Checkpoint\(resume=True, strict=False\)"):
        train(0.1)
    assert train(0.01, strict=False)["lr"] == [0.1, 0.1, 0.01, 0.01, 0.01]


@pytest.mark.parametrize(
    ("values", "best", "kept", "line"),
    [
        ([3, 1, 4, 2, 5, 6, 7], 2, 4, "epoch 4, the best that could still be restored; the best was epoch 2"),
        ([3, 2, 1, 4, 5, 6, 7], 3, 3, "epoch 3, the best ("),
    ],
)
def test_a_stopper_added_on_a_resume_counts_the_earlier_epochs(values, best, kept, line, capsys):
    script, fitted = Script(values), model()
    run(3, val=DATA, callbacks=[script])
    history = run(7, fitted, val=DATA, callbacks=[script, EarlyStopping(patience=3)], verbose=2)
    assert (history.best_epoch, len(history.epoch)) == (best, best + 3) and line in capsys.readouterr().out
    assert_same_weights(fitted, script.weights[kept], exactly=True)


def test_a_stopper_whose_mode_is_reversed_judges_the_earlier_epochs_again():
    script, fitted = Script([9, 8, 7, 6, 5, 6], "score"), model()
    run(2, callbacks=[script, EarlyStopping("score", patience=3, mode="max")])
    history = run(6, fitted, callbacks=[script, EarlyStopping("score", patience=3, mode="min")])
    assert (history.best_epoch, history.stop_reason) == (5, "completed")
    assert_same_weights(fitted, script.weights[5], exactly=True)


def test_a_run_that_a_callback_stopped_stays_finished():
    def train(**options):
        fitted = model()
        stop = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(fitted, "stop_training", epoch == 6))
        history = run(9, fitted, callbacks=[stop], **options)
        return len(history.epoch), history.stop_reason

    assert [train(), train(), train(strict=False)] == [(6, "callback"), (6, "callback"), (9, "completed")]


def test_a_sequence_of_schedulers_resumes_in_its_warm_up():
    with pytest.raises(KeyboardInterrupt):
        run(7, model(scheduler=sequential(2)), callbacks=[Interrupt(2)])
    assert run(7, model(scheduler=sequential(2)))["lr"] == fit(model(scheduler=sequential(2)), DATA, None, 7)["lr"]


def test_a_long_run_spends_a_bounded_share_of_its_time_on_saving(monkeypatch):
    """By a clock on which a save takes 5 ticks and an epoch 1."""
    ticks, saves = [0], []
    write = fitkit._utils.files.write_tensors

    def slow_write(path, state):
        saves.append(state["fit"]["position"]["epoch"])
        ticks[0] += 5
        write(path, state)

    monkeypatch.setattr("fitkit.callbacks.checkpoint.MANY_EPOCHS", 3)
    monkeypatch.setattr("fitkit._utils.files.write_tensors", slow_write)
    monkeypatch.setattr("time.monotonic", lambda: ticks[0])
    run(100, callbacks=[fitkit.LambdaCallback(on_epoch_end=lambda *_: ticks.append(ticks.pop() + 1))])
    assert saves == [0, 1, 2, 3, 48, 93, 100]


def test_other_rows_in_another_container_are_refused_but_the_same_ones_are_not():
    run(1, data=(X[:20], y[:20]))
    with pytest.raises(ValueError, match="the training data"):
        run(2, data=TensorDataset(X[20:], y[20:]))
    assert len(run(2, data=TensorDataset(X[:20], y[:20]))["loss"]) == 2


READERS = {
    "namespace": lambda s: (lambda args: lambda *pair: F.cross_entropy(*pair) * args.s)(SimpleNamespace(s=s, t=time())),
    "dict": lambda s: (lambda config: lambda *pair: F.cross_entropy(*pair) * config["loss"]["s"])({"loss": {"s": s}}),
}


@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_a_number_that_the_loss_reads_from_a_config_is_compared(make):
    run(1, model(loss=make(1.0)))
    with pytest.raises(ValueError, match=r"the loss.*s=1\.0.*s=2\.0"):
        run(2, model(loss=make(2.0)))
    assert len(run(2, model(loss=make(1.0)))["loss"]) == 2


@pytest.mark.parametrize("change", [{"gain": 2.0}, {"act": torch.tanh}])
def test_what_a_forward_reads_from_its_module_is_compared_unless_training_changes_it(change):
    def forward(self, x):
        self.calls += 1
        return self.b(self.act(x)) * self.gain * self.beta

    def build(**members):
        return with_forward(forward, **{"gain": 1.0, "act": torch.relu, "beta": 0.1, "calls": 0, **members})

    net = build()
    anneal = fitkit.LambdaCallback(on_epoch_begin=lambda epoch, logs: setattr(net, "beta", epoch / 4))
    run(1, model(net), callbacks=[anneal])
    with pytest.raises(ValueError, match=f"the {next(iter(change))} of"):
        run(2, model(build(**change)))
    assert len(run(2, model(net), callbacks=[anneal])["loss"]) == 2


def test_a_variable_that_a_generator_uses_may_be_renamed():
    run(1, model(loss=lambda a, z: sum(F.cross_entropy(a / k, z) for k in (1, 2))))
    assert len(run(2, model(loss=lambda z, a: sum(F.cross_entropy(z / k, a) for k in (1, 2))))["loss"]) == 2


def test_a_run_that_stopped_early_goes_on_only_if_no_stopper_would_still_stop_it():
    def epochs(*stoppers, strict=False):
        return len(run(9, val=DATA, callbacks=[Script([1, *[2] * 8]), *stoppers], strict=strict)["loss"])

    assert epochs(EarlyStopping(patience=2)) == epochs(EarlyStopping(patience=2)) == epochs(strict=True) == 3
    assert epochs(EarlyStopping(patience=5)) == 6
    assert epochs() == 9
