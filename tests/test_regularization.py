import itertools

import pytest
import torch
from support import Script, assert_same_weights, batches, by_hand, classes, fit, model, network, weights
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import swa_utils

from fitkit import Batch, EarlyStopping, WeightAveraging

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
