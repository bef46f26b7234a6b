"""Mistakes in compile, in callbacks and in resuming are refused with a message that names them."""

import os
from pathlib import Path

import pytest
import torch
from support import assert_same_weights, classes, fit, model, network
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as lrs

import fitkit
from fitkit import Checkpoint, Evaluate, LambdaCallback

DATA = classes()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"net": nn.ReLU()}, ValueError, "no parameters to train"),
        ({"net": network().requires_grad_(False), "optimizer": {}}, ValueError, r"must map globs.*got \{\}"),
        ({"optimizer": "lbfgs", "lr": {"0.*": 0.5}}, ValueError, "lr cannot differ.*LBFGS"),
        ({"prepare": "graph"}, TypeError, "prepare must be a function.*'graph'"),
        ({"augment": "flip"}, TypeError, "augment must be a function.*'flip'"),
        ({"scheduler": "cosine"}, ValueError, "scheduler must be 'one_cycle'.*'cosine'"),
        ({"scheduler": {"*": 0.1}}, TypeError, "scheduler must be 'one_cycle'.*got 0.1"),
    ],
)
def test_compile_refuses(options, error, message):
    with pytest.raises(error, match=message):
        model(**options)


@pytest.mark.parametrize(
    ("scheduler", "val", "error", "message"),
    [
        (lambda o: lrs.StepLR(optim.SGD(network().parameters()), 1), None, TypeError, "of the optimizer it is given"),
        (lrs.ReduceLROnPlateau, None, ValueError, "needs validation data"),
        (lambda o: lrs.ReduceLROnPlateau(o, "max"), DATA, ValueError, "mode='min'"),
    ],
)
def test_an_unusable_scheduler_is_refused_before_training(scheduler, val, error, message):
    fitted = model(scheduler=scheduler)
    with pytest.raises(error, match=message):
        fit(fitted, DATA, val)
    assert_same_weights(fitted, network(), exactly=True)


def test_a_group_can_split_under_a_scheduler_only_if_it_was_split_before_the_fit():
    fitted = model(scheduler=lambda o: lrs.StepLR(o, 9))
    split = LambdaCallback(on_epoch_begin=lambda epoch, logs: fitted.set(weight_decay={"0.*": 0.1}))
    with pytest.raises(ValueError, match=r"while a scheduler runs.*before the fit"):
        fit(fitted, DATA, callbacks=[split])
    fit(fitted.set(weight_decay={"0.*": 0.2}), DATA, callbacks=[split])
    assert [group["weight_decay"] for group in fitted.optimizer.param_groups] == [0.1, 0]


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match=r"device='gpu' is not available.*'auto'"):
        fitkit.Model(network(), "gpu")


def test_freeze_takes_globs_and_not_layers():
    fitted = model()
    with pytest.raises(TypeError, match=r"by a glob.*Linear"):
        fitted.freeze(fitted.module[0])


def test_a_wholly_frozen_model_is_refused_until_it_is_unfrozen():
    fitted = model().freeze()
    with pytest.raises(ValueError, match=r"Every parameter is frozen.*unfreeze"):
        fit(fitted, DATA)
    assert fit(fitted.unfreeze(), DATA).stop_reason == "completed"


def test_an_optimizers_own_error_is_passed_on():
    class Broken(optim.SGD):
        def step(self):
            raise ArithmeticError("singular matrix")

    with pytest.raises(ArithmeticError, match="singular matrix"):
        fit(model(optimizer=Broken), DATA)


def test_minimize_is_refused_in_a_hook():
    class Own(fitkit.Model):
        def train_step(self, batch):
            self.minimize(loss := F.cross_entropy(self.module(batch.x), batch.y))
            return loss

    fitted = Own(network(), "cpu").compile("sgd")
    extra = LambdaCallback(on_epoch_end=lambda epoch, logs: fitted.minimize(fitted.module(DATA[0]).mean()))
    with pytest.raises(ValueError, match="only inside train_step"):
        fit(fitted, DATA, callbacks=[extra])


def test_evaluate_needs_data_sets_with_distinct_names():
    with pytest.raises(TypeError, match="as keywords"):
        Evaluate()
    with pytest.raises(ValueError, match="both have a data set named 'test'"):
        fit(model(), DATA, callbacks=[Evaluate(test=DATA), Evaluate(other=DATA, test=DATA)])


def test_two_callbacks_cannot_write_one_file():
    with pytest.raises(ValueError, match=r"Two callbacks would write.*run\.pt"):
        fit(model(), DATA, DATA, callbacks=[fitkit.SaveBest("run.pt"), Checkpoint("./run.pt")])
    assert not os.listdir()


def test_a_second_fit_cannot_write_the_file_of_a_running_one():
    inner = LambdaCallback(on_epoch_begin=lambda epoch, logs: fit(model(), DATA, callbacks=[Checkpoint("run.pt")]))
    with pytest.raises(FileExistsError, match="Another fit is writing"):
        fit(model(), DATA, callbacks=[Checkpoint("run.pt"), inner])


def test_a_fit_removes_the_temporary_file_of_a_killed_save():
    Path(".run.pt.0a1b2c3d.partial").touch()
    fit(model(), DATA, callbacks=[Checkpoint("run.pt")])
    assert os.listdir() == ["run.pt"]


def test_a_save_that_torch_refuses_leaves_the_earlier_file():
    fitted = model()
    fitted.save("model.pt")
    before, shared = Path("model.pt").read_bytes(), torch.zeros(2)
    fitted.module.register_buffer("floats", shared)
    fitted.module.register_buffer("bits", shared.view(torch.int32))
    with pytest.raises(RuntimeError, match="different types"):
        fitted.save("model.pt")
    assert os.listdir() == ["model.pt"] and Path("model.pt").read_bytes() == before


class SaveAtStart(fitkit.Callback):
    priority = fitkit.Priority.CHECKPOINT

    def on_train_begin(self, logs):
        self.model.fit_state.state_dict()


@pytest.mark.parametrize(
    ("epochs", "callbacks", "message"),
    [
        (1, [], "at epoch 2, past epochs=1"),
        (3, [Checkpoint("other.pt", resume=True)], "only one checkpoint"),
        (3, [SaveAtStart()], "cannot be saved in on_train_begin"),
    ],
)
def test_a_refused_resume_leaves_the_checkpoint(epochs, callbacks, message):
    fit(model(), DATA, epochs=2, callbacks=[Checkpoint("run.pt"), Checkpoint("other.pt")])
    before = Path("run.pt").read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(model(), DATA, epochs=epochs, callbacks=[Checkpoint("run.pt", resume=True), *callbacks])
    assert Path("run.pt").read_bytes() == before
