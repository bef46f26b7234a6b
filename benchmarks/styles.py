"""Small networks in the styles that people write. Each takes rows of 16 numbers and gives three logits.

A style is a `forward`, with the members that it needs beside the layers `first` (16 to 16) and `last` (16 to 3).
"""

import argparse
import copy
import enum
import functools
import logging
import math
import operator
import random
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import einops
import numpy as np
import torch
from einops.layers.torch import Rearrange
from torch import Tensor, distributions, nn
from torch.autograd import Variable
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

import fitkit

STYLES: dict[str, Callable[..., fitkit.Model]] = {}
SETTINGS = {"scale": 0.5, "layers": 2}
DEVICE = torch.device("cpu")
logger = logging.getLogger(__name__)


def style(kind: type = fitkit.Model, loss: Any = "cross_entropy", **members: Any) -> Callable[[Any], Any]:
    """Register a `forward`. A member that is a function of no arguments is called, to get a fresh one."""

    def register(forward: Any) -> Any:
        def build(**options: Any) -> fitkit.Model:
            torch.manual_seed(0)
            net = type("Net", (nn.Module,), {"forward": forward})()
            for name, member in {
                "first": lambda: nn.Linear(16, 16),
                "last": lambda: nn.Linear(16, 3),
                **members,
            }.items():
                is_maker = getattr(member, "__name__", "") == "<lambda>"
                setattr(net, name, member() if is_maker else copy.deepcopy(member))
            return kind(net, "cpu").compile("sgd", loss, lr=0.05, **options)

        STYLES[forward.__name__.replace("_", " ")] = build
        return forward

    return register


class Activation(enum.Enum):
    RELU = "relu"
    TANH = "tanh"


@dataclass
class Config:
    heads: int = 2
    seed: int = 0
    widths: list[int] = field(default_factory=lambda: [8, 8])
    activation: Activation = Activation.TANH

    @property
    def head_size(self) -> int:
        return 16 // self.heads


@dataclass(frozen=True)
class Outputs:
    logits: Tensor
    hidden: Tensor


class Pair(NamedTuple):
    logits: Tensor
    hidden: Tensor


class Constants:
    SCALE = 0.25


class AttributeDict(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strength: float) -> Tensor:
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.neg() * ctx.strength, None


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return gradient * (x.abs() < 1)


class Symmetric(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.triu() + weight.triu(1).T


class Lambda(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class FocalLoss:
    def __init__(self, gamma: float) -> None:
        self.gamma = gamma

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        each = F.cross_entropy(output, target, reduction="none")
        return ((1 - (-each).exp()) ** self.gamma * each).mean()


def swish(x: Tensor, beta: float = 1.0) -> Tensor:
    return x * torch.sigmoid(beta * x)


def plain(self: Any, x: Tensor) -> Tensor:
    return self.last(F.relu(self.first(x)))


def like_plain(name: str, *arguments: Any, **members: Any) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return plain(self, x)

    forward.__name__ = name
    style(*arguments, **members)(forward)


# Configuration


@style(config=Config())
def config_dataclass(self, x):
    heads = self.first(x).view(-1, self.config.heads, self.config.head_size)
    return self.last(heads.softmax(-1).flatten(1))


@style(args=argparse.Namespace(scale=2.0, residual=True, data="wine.csv"))
def argparse_namespace(self, x):
    hidden = self.first(x) * self.args.scale
    return self.last(hidden + x if self.args.residual else hidden)


@style(config=SimpleNamespace(model=SimpleNamespace(slope=0.1)))
def nested_namespace(self, x):
    return self.last(F.leaky_relu(self.first(x), self.config.model.slope))


@style(options={"slope": 0.2})
def config_dict(self, x):
    return self.last(F.leaky_relu(self.first(x), self.options["slope"]) * self.options.get("gain", 1))


@style(config=lambda: AttributeDict(gain=1.5))
def attribute_dict(self, x):
    return plain(self, x) * self.config.gain


@style()
def global_dict(self, x):
    for _ in range(SETTINGS["layers"]):
        x = self.first(x).tanh()
    return self.last(x) * SETTINGS["scale"]


@style()
def class_of_constants(self, x):
    return plain(self, x) * Constants.SCALE


@style(config=Config())
def list_of_sizes(self, x):
    parts = []
    for part in self.first(x).split(self.config.widths, dim=1):
        parts.append(part.softmax(1))
    return self.last(torch.cat(parts, 1))


@style(config=Config())
def enum_choice(self, x):
    return self.last(self.first(x).relu() if self.config.activation is Activation.RELU else self.first(x).tanh())


@style(activations={"gelu": F.gelu, "swish": swish}, choice="swish")
def dict_of_functions(self, x):
    return self.last(self.activations[self.choice](self.first(x)))


# NumPy and the standard library


@style()
def numpy_sqrt(self, x):
    return self.last(self.first(x) / np.sqrt(x.size(-1)))


@style(image=(4, 4))
def numpy_prod(self, x):
    return plain(self, x.view(-1, *self.image).view(-1, int(np.prod(self.image))))


@style(means=np.linspace(-1, 1, 16))
def numpy_attribute(self, x):
    return plain(self, x - torch.from_numpy(self.means).float())


@style()
def math_constants(self, x):
    return self.last(torch.sin(2 * math.pi * self.first(x)) / math.sqrt(np.pi))


@style()
def functools_reduce(self, x):
    return plain(self, x.view(-1, functools.reduce(operator.mul, x.shape[1:])))


@style(activation=functools.partial(F.elu, alpha=0.5))
def partial_function(self, x):
    return self.last(self.activation(self.first(x)))


# Looking at itself


@style(fc0=lambda: nn.Linear(16, 16), fc1=lambda: nn.Linear(16, 16))
def getattr_of_layers(self, x):
    for place in range(2):
        x = getattr(self, f"fc{place}")(x).relu()
    return self.last(x)


@style(name="silu")
def getattr_of_a_function(self, x):
    return self.last(getattr(F, self.name)(self.first(x)))


@style()
def hasattr_check(self, x):
    return plain(self, self.norm(x) if hasattr(self, "norm") else x)


@style(blocks=lambda: nn.ModuleList([nn.Linear(16, 16), nn.ReLU()]))
def isinstance_check(self, x):
    for layer in self.blocks:
        x = layer(x) + x if isinstance(layer, nn.Linear) else layer(x)
    return self.last(x if isinstance(x, torch.Tensor) else x[0])


@style()
def private_table_of_layers(self, x):
    for layer in self._modules.values():
        x = layer(x)
    return x


@style()
def named_children(self, x):
    outputs = OrderedDict()
    for name, layer in self.named_children():
        outputs[name] = x = layer(x)
    return outputs["last"]


@style()
def device_of_a_parameter(self, x):
    return plain(self, x.to(next(self.parameters()).device) + torch.zeros(16).to(DEVICE))


@style()
def asks_for_cuda(self, x):
    noise = torch.randn(x.size())
    if torch.cuda.is_available() and x.is_cuda:
        noise = noise.cuda()
    return plain(self, x + 0.1 * noise)


# Things made on the way


@style()
def layer_made_in_forward(self, x):
    return self.last(nn.LeakyReLU(0.2)(self.first(nn.Flatten()(x))))


like_plain(
    "loss_made_on_each_call", loss=lambda output, target: nn.CrossEntropyLoss(label_smoothing=0.1)(output, target)
)


@style()
def tensor_literal(self, x):
    return plain(self, (x - torch.tensor([0.45])) / torch.tensor(0.22))


@style()
def legacy_constructor(self, x):
    return plain(self, x + torch.FloatTensor(x.size()).normal_() * torch.Tensor([0.1]))


@style(lstm=lambda: nn.LSTM(4, 16, batch_first=True))
def variable(self, x):
    state = Variable(torch.zeros(1, x.size(0), 16)), Variable(torch.zeros(1, x.size(0), 16))
    return self.last(self.lstm(x.view(-1, 4, 4), state)[0][:, -1])


@style(gru=lambda: nn.GRU(4, 16, batch_first=True))
def new_from_a_weight(self, x):
    state = next(self.parameters()).data.new(1, len(x), 16).zero_()
    return self.last(self.gru(x.view(-1, 4, 4), state)[1][0])


@style(rnn=lambda: nn.RNN(4, 16, batch_first=True))
def state_that_requires_grad(self, x):
    state = torch.zeros(1, x.size(0), 16).requires_grad_()
    return self.last(self.rnn(x.view(-1, 4, 4), state.detach())[0][:, -1])


@style(table=None)
def table_made_once(self, x):
    if self.table is None:
        self.table = torch.arange(16).sin()
    return plain(self, x + self.table)


# Lines that never run


@style(debug=False)
def print_never_reached(self, x):
    if self.debug:
        print("input", x.shape)
    return plain(self, x)


@style()
def raise_never_reached(self, x):
    if x.dim() != 2:
        raise KeyError(f"{type(self).__name__} takes rows, got {tuple(x.shape)}")
    return plain(self, x)


@style()
def warning_never_reached(self, x):
    if x.size(1) != 16:
        warnings.warn("unexpected width", stacklevel=2)
        logger.warning("width %d", x.size(1))
    return plain(self, x)


@style()
def assert_on_values(self, x):
    assert not torch.isnan(x).any(), "NaN in the input"
    return plain(self, x)


@style()
def rare_branch_on_values(self, x):
    hidden = self.first(x)
    if x.abs().max() > 3.2:
        hidden = hidden / 2
    return self.last(hidden)


# Outputs


@style(loss=lambda output, target: F.cross_entropy(output.logits, target) + output.hidden.square().mean())
def dataclass_output(self, x):
    hidden = self.first(x)
    return Outputs(logits=self.last(hidden), hidden=hidden)


@style(loss=lambda output, target: F.cross_entropy(output.logits, target) + output.hidden.abs().mean())
def namedtuple_output(self, x):
    hidden = self.first(x)
    return Pair(self.last(hidden), hidden)


@style(loss=lambda output, target: F.cross_entropy(output["logits"], target))
def dict_output(self, x):
    return {"logits": plain(self, x), "inputs": x}


# Other libraries, and the rest of torch


@style()
def einops_functions(self, x):
    grid = einops.rearrange(self.first(x), "b (h w) -> b w h", h=4)
    return self.last(einops.repeat(einops.reduce(grid, "b w h -> b w", "mean"), "b w -> b (w r)", r=4))


like_plain("einops_layer", first=lambda: nn.Sequential(nn.Linear(16, 16), Rearrange("b (h w) -> b (w h)", h=4)))
like_plain("weight_norm", first=lambda: parametrizations.weight_norm(nn.Linear(16, 16)))
like_plain("spectral_norm", first=lambda: parametrizations.spectral_norm(nn.Linear(16, 16)))
like_plain(
    "own_parametrization", first=lambda: parametrize.register_parametrization(nn.Linear(16, 16), "weight", Symmetric())
)
like_plain("lambda_layer", first=lambda: nn.Sequential(nn.Linear(16, 16), Lambda(lambda x: x * x.sigmoid())))


@style()
def gradient_reversal(self, x):
    return self.last(Reversal.apply(self.first(x), 0.1))


@style()
def straight_through(self, x):
    return self.last(StraightThrough.apply(self.first(x)))


@style()
def normal_distribution(self, x):
    posterior = distributions.Normal(self.first(x), F.softplus(x) + 0.1)
    return self.last(posterior.rsample()) - distributions.kl_divergence(posterior, distributions.Normal(0, 1)).mean()


@style(drop=0.2)
def stochastic_depth(self, x):
    kept = x.new_empty(len(x), 1).bernoulli_(1 - self.drop) if self.training else 1 - self.drop
    return self.last(x + self.first(x) * kept)


@style(qkv=lambda: nn.Linear(4, 12), causal=lambda: nn.Buffer(torch.ones(8, 8).tril()))
def attention_by_hand(self, x):
    query, key, value = self.qkv(x.view(-1, 4, 4)).split(4, dim=2)
    scores = (query @ key.transpose(-2, -1) * key.size(-1) ** -0.5).masked_fill(self.causal[:4, :4] == 0, float("-inf"))
    return self.last(torch.einsum("bts,bsd->btd", scores.softmax(-1), value).contiguous().view(-1, 16))


@style(encoder=lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1))
def causal_encoder(self, x):
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    return self.last(self.encoder(x.view(-1, 4, 4), mask=mask).flatten(1))


@style(mean=lambda: nn.Buffer(torch.zeros(16)))
def running_mean_by_hand(self, x):
    if self.training:
        with torch.no_grad():
            self.mean.lerp_(x.mean(0), 0.1)
    return plain(self, x - self.mean)


@style()
def clamps_its_weights(self, x):
    self.first.weight.data.clamp_(-0.2, 0.2)
    return plain(self, x)


@torch.no_grad()
def _scale_of(x: Tensor) -> Tensor:
    return x.std(1, keepdim=True)


@style()
def helper_without_gradients(self, x):
    return plain(self, x / _scale_of(x))


# Losses, and compute_loss


def _one_hot_loss(output: Tensor, target: Tensor) -> Tensor:
    return -(F.one_hot(target, output.shape[1]) * output.log_softmax(1)).sum(1).mean()


like_plain("loss_object", loss=FocalLoss(2.0))
like_plain("loss_with_one_hot", loss=_one_hot_loss)


class Penalized(fitkit.Model):
    def compute_loss(self, batch: fitkit.Batch) -> Any:
        result = super().compute_loss(batch)
        size = sum(weight.square().sum() for name, weight in self.module.named_parameters() if "bias" not in name)
        return {**result, "loss": result["loss"] + 1e-3 * size, "size": size}


class Annealed(fitkit.Model):
    def compute_loss(self, batch: fitkit.Batch) -> Any:
        output = self.module(batch.x)
        return F.cross_entropy(output, batch.y) + min(1, self.epoch / 3) * output.square().mean()


class Distilled(fitkit.Model):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.teacher, self.temperature = nn.Linear(16, 3).eval(), 2.0

    def compute_loss(self, batch: fitkit.Batch) -> Any:
        with torch.no_grad():
            soft = (self.teacher(batch.x) / self.temperature).softmax(1)
        return F.cross_entropy(self.module(batch.x) / self.temperature, soft)


class Physical(fitkit.Model):
    def compute_loss(self, batch: fitkit.Batch) -> Any:
        with torch.enable_grad():
            x = batch.x.clone().requires_grad_(True)
            output = self.module(x)
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.cross_entropy(output, batch.y) + slope.square().mean()


like_plain("compute_loss_with_a_penalty", Penalized)
like_plain("compute_loss_that_reads_the_epoch", Annealed)
like_plain("compute_loss_with_a_teacher", Distilled)
like_plain("compute_loss_with_a_derivative", Physical)


# These must run for real on every step.


@style()
def keeps_its_activations(self, x):
    self.hidden = self.first(x).relu()
    return self.last(self.hidden)


@style()
def python_randomness(self, x):
    return plain(self, x.flip(1) if self.training and random.random() < 0.3 else x)


@style()
def boolean_mask(self, x):
    return plain(self, x - x[x > 0].mean())


@style(norms=[])
def logs_to_a_list(self, x):
    self.norms.append(x.norm().detach())
    return plain(self, x)


def main() -> None:
    """Say which styles are replayed, and why the others are not."""
    x = torch.randn(512, 16)
    replayed = 0
    for name, build in STYLES.items():
        model = build()
        model.fit((x, x[:, :3].argmax(1)), epochs=5, batch_size=8, verbose=0)
        shortcut = next(each for each in model.explain().shortcuts if each.name == "replayed steps")
        replayed += shortcut.ran
        print(f"{name}: {shortcut.note}")
    print(f"{replayed} of {len(STYLES)} styles are replayed.")


if __name__ == "__main__":
    main()
