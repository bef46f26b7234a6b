"""The public protocol is enough to write any built-in callback."""

import copy
import functools
import pickle

import pytest
import torch
from support import Interrupt, Script, assert_same_weights, classes, fit, model, network, weights
from torch.optim.swa_utils import AveragedModel

import fitkit
from fitkit import Callback, LambdaCallback, Priority

DATA = classes()
HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def test_hooks_run_in_order_and_count_from_one():
    events = []

    def note(name, *arguments):
        events.append((name.removeprefix("on_"), *(each for each in arguments if isinstance(each, int))))

    everything = LambdaCallback(**{name: functools.partial(note, name) for name in HOOKS})
    fit(model(accumulate=2), DATA, DATA, 2, [[[everything]]], val_every=2)
    batches = [(f"train_batch_{side}", batch) for batch in (1, 2) for side in ("begin", "end")]
    assert events == [
        *[("setup",), ("train_begin",)],
        *[("epoch_begin", 1), *batches, ("optimizer_step", 1), ("epoch_end", 1)],
        *[("epoch_begin", 2), *batches, ("optimizer_step", 2), ("validation_begin",), ("validation_end",)],
        *[("epoch_end", 2), ("train_end",)],
    ]


def test_validation_hooks_see_the_logs_so_far_and_may_add_to_them():
    looks = LambdaCallback(
        on_validation_begin=lambda logs: logs.update(before=",".join(logs)),
        on_validation_end=lambda logs: logs.update(gap=logs["val_loss"] - logs["loss"]),
    )
    history = fit(model(), DATA, DATA, 1, looks)
    assert (history["before"], history["gap"]) == (["loss"], [history["val_loss"][0] - history["loss"][0]])


def test_fit_state_describes_the_fit_while_it_runs():
    fitted, seen = model(accumulate=2), []

    def look(*_):
        state = fitted.fit_state
        seen.append((state.epoch, state.completed_epochs, state.batch, state.step, state.stop_reason))
        assert (state.epochs, state.batches_per_epoch, state.train_data.rows, state.val_data.rows) == (2, 4, 40, 10)

    callback = LambdaCallback(on_setup=look, on_optimizer_step=look, on_train_end=look)
    fit(fitted, DATA, 0.2, 2, callback, batch_size=10)
    steps = [(1, 0, 2, 1, None), (1, 0, 4, 2, None), (2, 1, 2, 3, None), (2, 1, 4, 4, None)]
    assert seen == [(0, 0, 0, 0, None), *steps, (2, 2, 0, 4, "completed")]
    with pytest.raises(AttributeError, match="only during a fit"):
        look()


def test_a_refusal_in_on_setup_changes_nothing():
    class Picky(Callback):
        priority = Priority.CHECKPOINT

        def on_setup(self):
            self.model.fit_state.add_finalizer(lambda: ran.append("finalizer"))
            raise ValueError("not this fit")

    fitted, ran = model(scheduler="one_cycle"), []
    history = fit(fitted, DATA)
    before = weights(fitted), copy.deepcopy(fitted.optimizer.state_dict())
    others = LambdaCallback(on_train_begin=ran.append, on_train_end=ran.append)
    with pytest.raises(ValueError, match="not this fit"):
        fit(fitted, DATA, callbacks=[others, Picky()])
    torch.testing.assert_close((weights(fitted), fitted.optimizer.state_dict()), before, rtol=0, atol=0)
    assert fitted.history is history and ran == ["finalizer"]


def test_priority_orders_callbacks_around_the_history():
    seen = []

    def at(priority):
        callback = LambdaCallback(on_epoch_end=lambda *_: seen.append((priority, len(fitted.history.epoch))))
        callback.priority = priority
        return callback

    fitted = model()
    fit(fitted, DATA, callbacks=[at(priority) for priority in (1000, Priority.OUTPUT, 199, 0, -1000)])
    assert seen == [(-1000, 0), (0, 0), (199, 0), (200, 1), (1000, 1)]
    with pytest.raises(TypeError, match=r"LambdaCallback.priority.*'high'"):
        fit(fitted, DATA, callbacks=at("high"))


@pytest.mark.parametrize(("hook", "steps"), [("on_optimizer_step", 1), ("on_epoch_begin", 5), ("on_train_begin", 0)])
def test_a_stop_takes_effect(hook, steps):
    fitted, made = model(), []
    callbacks = (
        LambdaCallback(**{hook: lambda *_: fitted.fit_state.stop()}),
        LambdaCallback(on_optimizer_step=made.append),
    )
    history = fit(fitted, DATA, DATA, 3, callbacks, batch_size=10)
    assert (len(made), history.stop_reason, len(history.epoch)) == (steps, "callback", bool(steps))


class WarmUp(Callback):
    def on_setup(self):
        self.lr = self.model.fit_state.override("lr", by="WarmUp")
        self.lr.set(0.0)

    def on_optimizer_step(self, step):
        self.lr.set(0.01 * step)


def test_an_override_lasts_for_one_fit_and_has_one_owner():
    fitted = model(lr=0.5)
    assert fit(fitted, DATA, None, 3, WarmUp())["lr"] == [0, 0.02, 0.04]
    assert fitted.settings["lr"] == 0.5
    with pytest.raises(ValueError, match="Both a Schedule and WarmUp would change lr"):
        fit(fitted, DATA, callbacks=[WarmUp(), fitkit.Schedule(lr={2: 0.1})])


class Averaging(Callback):
    """A user's own weight averaging, on torch's AveragedModel."""

    priority = Priority.WEIGHTS

    def on_train_begin(self, logs):
        self.average, self.plain = AveragedModel(self.model.module), None

    @fitkit.read_only
    def on_optimizer_step(self, step):
        self.average.update_parameters(self.model.module)

    def on_validation_begin(self, logs):
        self.plain = copy.deepcopy(self.model.module.state_dict())
        self.model.module.load_state_dict(self.average.module.state_dict())

    def on_epoch_begin(self, epoch, logs):
        if self.plain:
            self.model.module.load_state_dict(self.plain)


def test_a_user_can_write_weight_averaging(shortcuts):
    theirs, ours = model(lr=0.05), model(lr=0.05)
    expected = fit(ours, DATA, DATA, 5, fitkit.WeightAveraging(None), batch_size=5, seed=0)
    shortcuts.clear()
    history = fit(theirs, DATA, DATA, 5, Averaging(), batch_size=5, seed=0)
    assert_same_weights(theirs, ours)
    assert history["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5) and shortcuts["replayed steps"] > 40


class OwnCheckpoint(Callback):
    """A user's own checkpoint, which keeps a file for every third step."""

    priority = Priority.CHECKPOINT

    def __init__(self, start_from=None):
        self.start_from = start_from

    def on_setup(self):
        if self.start_from:
            self.model.fit_state.resume(torch.load(self.start_from))

    @fitkit.read_only
    def on_optimizer_step(self, step):
        if step % 3 == 0:
            torch.save(self.model.fit_state.state_dict(), f"step{step}.pt")


def test_a_user_can_write_a_checkpoint_that_resumes_exactly(tmp_path):
    def train(checkpoint, lr=0.05):
        fitted = model(network(0.3, batch_norm=True), lr=lr, metrics=["f1"], scheduler="one_cycle")
        callbacks = [checkpoint, fitkit.EarlyStopping(), fitkit.CSVLogger("log.csv")]
        return fitted, fit(fitted, DATA, DATA, 4, callbacks, batch_size=8), (tmp_path / "log.csv").read_text()

    whole, *expected = train(OwnCheckpoint())
    for step in (3, 12, 21):
        resumed, *records = train(OwnCheckpoint(f"step{step}.pt"))
        assert_same_weights(resumed, whole, exactly=True)
        assert records == expected
    with pytest.raises(ValueError, match=r"lr: 0.05 there, 0.1 here"):
        train(OwnCheckpoint("step3.pt"), lr=0.1)


def test_a_user_can_write_early_stopping_that_the_display_describes(capsys):
    class StopAtOnce(Callback):
        priority = Priority.MONITOR

        def on_epoch_end(self, epoch, logs):
            state = self.model.fit_state
            if epoch == 1:
                best = weights(self.model)
                state.add_finalizer(lambda: self.model.module.load_state_dict(best))
                state.history.best_epoch, state.outcome.weights = 1, "best"
            else:
                state.outcome.plateau = fitkit.Plateau("val_loss", 1)
                state.stop("early_stopping")

    fitted, script, at_end = model(), Script([1.0, 2.0, 3.0]), []
    look = LambdaCallback(on_train_end=lambda logs: at_end.append(weights(fitted)))
    assert fit(fitted, DATA, DATA, 3, [look, StopAtOnce(), script], verbose=1).stop_reason == "early_stopping"
    assert_same_weights(at_end[0], script.weights[1], exactly=True)
    assert "val_loss did not improve in 1 check. Kept the weights of epoch 1, the best (val" in capsys.readouterr().out


def test_finalizers_all_run_after_an_error_and_before_on_train_end():
    fitted, events = model(), []

    def add_two():
        fitted.fit_state.add_finalizer(lambda: 1 / 0)
        fitted.fit_state.add_finalizer(lambda: events.append(fitted.fit_state.stop_reason))

    callback = LambdaCallback(on_setup=add_two, on_train_end=lambda logs: events.append("end"))
    with pytest.raises(ZeroDivisionError):
        fit(fitted, DATA, None, 3, [callback, Interrupt(2)])
    assert events == ["interrupted", "end"]


def test_read_only_is_a_promise_of_one_function_alone(shortcuts):
    def halve(*_):
        fitted.module[2].weight.data = fitted.module[2].weight.data * 0.5

    class Subclass(fitkit.WeightNormLogger):
        on_epoch_end = halve

    wrapper = functools.wraps(fitkit.read_only(lambda *_: None))(lambda *_: halve())
    for callback in (Subclass(), LambdaCallback(on_epoch_end=wrapper)):
        runs = []
        for fast in (True, False):
            runs.append(fitted := model(fast=fast))
            fit(fitted, DATA, None, 3, callback, batch_size=5, seed=0)
        assert_same_weights(*runs)
    assert shortcuts["replayed steps"] and not shortcuts["failed checks"]


def test_callbacks_that_only_read_cost_no_check_of_the_guards(shortcuts):
    quiet = LambdaCallback(on_optimizer_step=fitkit.read_only([].append))
    built_in = [fitkit.EarlyStopping(), fitkit.WeightNormLogger(), fitkit.Checkpoint("run.pt"), fitkit.CSVLogger("log")]
    fit(model(), DATA, DATA, 20, [quiet, built_in], batch_size=10, verbose=1)
    assert shortcuts["guard checks"] <= 3  # one after each recording
    fit(model(), DATA, DATA, 20, LambdaCallback(on_optimizer_step=lambda step: None), batch_size=10)
    assert shortcuts["guard checks"] > 100


def test_a_model_copied_inside_a_hook_can_fit():
    fitted, twins = model(), []
    copies = LambdaCallback(
        on_epoch_end=lambda *_: twins.extend([copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))])
    )
    fit(fitted, DATA, callbacks=copies)
    for each in (fitted, *twins):
        fit(each, DATA, seed=0)
        assert_same_weights(each, fitted, exactly=True)


@pytest.mark.parametrize("priority", [Priority.DEFAULT, Priority.CHECKPOINT])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_fit_is_saved_only_where_it_can_go_on_exactly(hook, priority):
    def train(**hooks):
        callback = LambdaCallback(**{name: functools.partial(use, fitted) for name, use in hooks.items()})
        callback.priority = priority
        return fit(fitted, DATA, DATA, 3, callback, batch_size=10)

    fitted, states = model(accumulate=2, scheduler="one_cycle"), []
    save = {hook: lambda model, *_: states.append(copy.deepcopy(model.fit_state.state_dict()))}
    if priority < Priority.CHECKPOINT or hook not in ("on_train_begin", "on_optimizer_step", "on_epoch_end"):
        with pytest.raises(ValueError, match=r"on_optimizer_step.*Priority.CHECKPOINT"):
            train(**save)
        return
    whole = train(**save)
    for state in states * 2:  # a resume leaves its state as it was
        fitted = model(accumulate=2, scheduler="one_cycle")
        assert train(on_setup=lambda model, state=state: model.fit_state.resume(state)) == whole


@pytest.mark.parametrize(
    ("hook", "misuse", "message"),
    [
        ("on_train_begin", lambda state: state.resume({}), "resume must be called in on_setup.*on_train_begin"),
        ("on_epoch_begin", lambda state: state.override("lr", by="me"), "override must be called in on_setup"),
        ("on_train_begin", lambda state: state.claim_file("a", by="me"), "claim_file must be called in on_setup"),
        ("on_epoch_end", lambda state: state.require_on_resume("a", 1), "must be called in on_setup"),
        ("on_setup", lambda state: state.override("lr", 0.1), r"by='MyCallback'\).set\(0.1\)"),
        ("on_setup", lambda state: state.resume("run.pt"), r"torch.load\(path\)"),
        ("on_setup", lambda state: state.add_finalizer(None), "function"),
        (
            "on_epoch_end",
            lambda state: state.stop("time limit"),
            "'callback', 'early_stopping', 'time_limit'; got 'time limit'",
        ),
    ],
)
def test_a_misuse_of_fit_state_is_refused(hook, misuse, message):
    fitted = model()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(fitted, DATA, callbacks=LambdaCallback(**{hook: lambda *_: misuse(fitted.fit_state)}))


def test_an_override_ends_with_its_fit():
    fitted, warm_up = model(lr=0.5), WarmUp()
    fit(fitted, DATA, callbacks=warm_up)
    with pytest.raises(ValueError, match=r"fit is over.*model.set"):
        warm_up.lr.set(0.1)
    assert fitted.settings["lr"] == 0.5


def test_a_stop_before_the_first_epoch_also_holds_on_a_resume():
    fit(model(), DATA, callbacks=fitkit.Checkpoint("run.pt"))
    fitted = model()
    stop = LambdaCallback(on_train_begin=lambda logs: fitted.fit_state.stop())
    history = fit(fitted, DATA, None, 3, [stop, fitkit.Checkpoint("run.pt", resume=True)])
    assert (history.epoch, history.stop_reason) == ([1], "callback")


@pytest.mark.parametrize(("kept", "said"), [("EMA", "Kept the EMA weights."), ("best", "Kept the best weights.")])
def test_the_closing_line_names_any_kind_of_weights(kept, said, capsys):
    fitted = model()
    note = LambdaCallback(on_setup=lambda: setattr(fitted.fit_state.outcome, "weights", kept))
    fit(fitted, DATA, callbacks=note, verbose=1)
    assert said in capsys.readouterr().out


def test_a_subclass_of_weight_averaging_with_its_own_hook_ends_with_the_average():
    class Logging(fitkit.WeightAveraging):
        def on_epoch_end(self, epoch, logs):
            logs["decay"] = self.decay

    runs = [model(lr=0.1), model(lr=0.1)]
    for fitted, callback in zip(runs, (Logging(), fitkit.WeightAveraging()), strict=True):
        fit(fitted, DATA, None, 3, callback, seed=0)
    assert_same_weights(*runs, exactly=True)
