"""Wrong arguments to the model, the callbacks, the plots and the experiments get errors that say what to do."""

import itertools
import sys

import pytest
import torch
from matplotlib.figure import Figure
from support import batches, classes, fit, model, network
from torch import nn

import fitkit
from fitkit.ensemble import Ensemble
from fitkit.sklearn import Classifier

X, y = DATA = classes(60)


def with_callbacks(*callbacks, net=None, data=DATA):
    return fit(model(net), data, DATA, callbacks=callbacks)


def logging(values):
    return fitkit.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(values))


def compare(build=model, train=DATA, val=0.2, vary=None, **options):
    return fitkit.compare(build, train, val, vary or {"lr": [0.1]}, **{"epochs": 1, "verbose": 0, **options})


def with_classes(*names):
    named = model()
    named.classes = names
    return named


def compile_during_a_fit():
    fitted = model()
    fit(fitted, DATA, callbacks=[fitkit.LambdaCallback(on_epoch_end=lambda *_: fitted.compile("sgd", "mse"))])


class OwnLoss(fitkit.Model):
    def compute_loss(self, batch):
        return self.module(batch.x).mean()


def diverging():
    return model(nn.Linear(5, 1), "sgd", "mse", lr=1e20)


REFUSED = {
    "an instance of torch.nn.Module": lambda: fitkit.Model(nn.Linear),
    "Call compile before fit": lambda: fitkit.Model(network()).fit(DATA),
    "compile cannot be called during a fit": compile_during_a_fit,
    "takes names or globs as text": lambda: model().set(lr={0: 0.1}),
    "start must be below end": lambda: model().find_lr(DATA, 1.0, 0.1),
    "Try a smaller start": lambda: diverging().find_lr((X, X[:, 0]), 1e20, 1e21),
    "is not a hook": lambda: fitkit.LambdaCallback(on_nothing=print),
    "on_epoch_end must be a function": lambda: fitkit.LambdaCallback(on_epoch_end=3),
    "LivePlot needs a file": lambda: with_callbacks(fitkit.LivePlot()),
    "monitor must be a logged name": lambda: fitkit.EarlyStopping(5),
    "needs 'mood' to be a number": lambda: with_callbacks(logging({"mood": "ok"}), fitkit.EarlyStopping("mood")),
    "only one WeightAveraging": lambda: with_callbacks(fitkit.WeightAveraging(), fitkit.WeightAveraging()),
    "WeightAveraging .*BatchNorm": lambda: with_callbacks(
        fitkit.WeightAveraging(), net=nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), data=iter([DATA])
    ),
    "Logged names must be text": lambda: with_callbacks(logging({1: 0.5})),
    "must be one number or a text": lambda: with_callbacks(logging({"all": torch.ones(2)})),
    "one value per epoch": lambda: fitkit.History({"loss": [1, 2], "val_loss": [1]}),
    "nothing to plot": lambda: fitkit.History().plot(path="a.png"),
    "plot takes Histories by name": lambda: fitkit.plot({"first": [1, 2]}),
    "has 1 panels, but ax has 2": lambda: with_callbacks().plot(ax=Figure().subplots(2)),
    "so it needs val": lambda: compare(val=None),
    "train must have a length": lambda: compare(train=Endless(), val=DATA, steps_per_epoch=2),
    "sets the seed of each fit itself": lambda: compare(seed=0),
    "build must be a function": lambda: compare(model()),
    "seeds must be a count, or different numbers": lambda: compare(seeds=[1, 1]),
    "groups must be a pair": lambda: compare(val=DATA, groups=y),
    "vary must map settings to values": lambda: compare(vary=["dropout"]),
    "not known whether a higher 'val_metric'": lambda: compare(
        lambda: model(metrics=[lambda output, target: output.mean()]), monitor="val_metric"
    ),
    "the baseline diverged": lambda: compare(diverging, (X, X[:, 0]), vary={"lr": [1e21]}, epochs=3).best,
    "saw different classes": lambda: Ensemble([with_classes("a", "b", "c"), with_classes("a", "b", "d")]),
    "has no loss of its own": lambda: Ensemble([OwnLoss(network()).compile("sgd")]).evaluate(DATA),
    "instance": lambda: Classifier(network()).fit(X, y),
    "A callback watches 'val_loss'": lambda: Classifier(callbacks=[fitkit.EarlyStopping()]).fit(X, y),
    "stopped being finite": lambda: Classifier(optimizer="sgd", lr=1e30, epochs=3).fit(X, y),
    "must give 3 outputs": lambda: Classifier(lambda n, _: nn.Linear(n, 4), epochs=1).fit(X, y),
    "Give val or folds": lambda: Classifier(val=0.2, folds=3).fit(X, y),
}


class Endless:
    def __iter__(self):
        return itertools.cycle(batches(*DATA, size=20))


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused(message):
    with pytest.raises((TypeError, ValueError, FloatingPointError), match=message):
        REFUSED[message]()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match="to_pandas needs pandas: pip install pandas"):
        fitkit.History().to_pandas()


def test_a_metric_that_refuses_some_resamples_still_gets_an_interval():
    def needs_the_rare_class(y_true, y_pred):
        if not y_true.any():
            raise ValueError("Only one class is present.")
        return (y_true == y_pred).mean()

    def build():
        return model(nn.Linear(5, 2), metrics=[needs_the_rare_class])

    options = {"epochs": 1, "batch_size": "full", "verbose": 0}
    score = fitkit.cross_validate(build, (X, torch.arange(60).lt(2).long()), 2, **options).scores[
        "needs_the_rare_class"
    ]
    assert score.low < score.mean < score.high


def test_an_error_that_follows_from_diverged_weights_is_reported_as_divergence():
    def own_bce(output, target):
        return nn.functional.binary_cross_entropy(output.sigmoid(), target)

    fitted = model(nn.Linear(5, 1), "sgd", own_bce)
    spoil = fitkit.LambdaCallback(on_optimizer_step=lambda _: fitted.module.bias.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="epoch 1") as caught:
        fit(fitted, (X, X[:, :1].gt(0).float()), callbacks=[spoil])
    assert isinstance(caught.value.__cause__, RuntimeError) and fitted.module.bias.isfinite().all()


def test_an_exit_during_the_display_is_not_taken_for_a_broken_pipe(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("builtins.print", lambda *_, **__: sys.exit(3))
        model().fit(DATA)


def test_lazy_layers_are_not_shared_among_processes():
    with pytest.raises(ValueError, match="Call the module on one batch"):
        fitkit.DistContext(0, 2).share_weights(nn.LazyLinear(2))
