"""The errors that losses and metrics raise, through the public interface."""

import math

import pytest
import torch
from support import Echo, assert_same_weights, fit, model, weights, with_forward
from torch import nn

import fitkit


def root_of_weight():
    """A classifier whose outputs are NaN once its one weight, which stays finite, is negative."""
    net = with_forward(lambda self, x: (x[:, :1] * self.scale.sqrt()).sigmoid(), a=None, b=None)
    net.scale = nn.Parameter(torch.ones(1))
    return net


OPPOSED = torch.ones(400, 1), torch.zeros(400)  # pushes that weight down


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("weight", [None, torch.ones(400)])
def test_nan_outputs_under_bce_are_divergence(fast, weight):
    fitted = model(root_of_weight(), "sgd", "bce", lr=0.02, fast=fast)
    before = weights(fitted)
    with pytest.raises(FloatingPointError, match="epoch 1"):
        fit(fitted, fitkit.Batch(*OPPOSED, weight), batch_size=2)
    assert fitted.history.stop_reason == "diverged"
    assert_same_weights(fitted, before, exactly=True)


def test_a_variant_with_nan_outputs_under_bce_does_not_end_a_sweep():
    def build():
        return model(root_of_weight(), "sgd", "bce", lr=1e-4)

    report = fitkit.compare(build, OPPOSED, 0.2, {"wild": {"lr": 0.5}}, seeds=2, epochs=2, verbose=0)
    assert (report.diverged["baseline"], report.diverged["wild"]) == (0, 2)


def test_bce_scores_a_nan_output_as_nan_and_still_refuses_logits():
    fitted = model(Echo(), loss="bce")
    fitted.module.register_forward_hook(lambda module, x, output: output.sqrt())
    assert math.isnan(fitted.evaluate(([0.25, -1.0], [1, 0]))["loss"])
    with pytest.raises(ValueError, match="bce_with_logits"):
        fitted.evaluate(([0.25, 4.0], [1, 0]))
