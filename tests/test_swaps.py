"""Each swapped kernel against the plain operator, and whole fits of modules that cannot be replayed."""

import copy
import math
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from spies import counting_shortcuts, swapping_everything
from support import Interrupt, assert_same_weights, by_hand, fit, model, with_forward
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fitkit
from fitkit._utils import private
from fitkit.accel import products, swaps

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
SIZES = st.sampled_from([1, 2, 3, 7, 16, 33, 130])
LAYOUTS = {
    "rows": lambda *shape: torch.randn(shape),
    "columns": lambda *shape: torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    "gaps": lambda *shape: torch.randn(*shape[:-1], shape[-1] + 3)[..., 1:-2],
    "every other": lambda *shape: torch.randn(*shape, 2)[..., 1],
    "expanded": lambda *shape: torch.randn(1, *shape[1:]).expand(shape),
    "one number": lambda *shape: torch.randn(()).expand(shape),
    "offset": lambda *shape: torch.randn(math.prod(shape) + 1)[1:].view(shape),
    "negated": lambda *shape: torch.randn(shape, dtype=torch.complex64).conj().imag,
}
LAYOUT = st.sampled_from(list(LAYOUTS.values()))


def compare(function, *tensors):
    """The results and gradients, with their strides. Returns the swaps that ran."""

    def run():
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*inputs)
        return output, *torch.autograd.grad(output, inputs, torch.arange(output.numel()).sin().view(output.shape))

    expected = run()
    assert swaps._install()
    with swapping_everything(), counting_shortcuts() as counts, private.with_own_kernels():
        found = run()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_stride=True, equal_nan=True)
    return counts


@settings(max_examples=300)
@given(SIZES, SIZES, SIZES, LAYOUT, LAYOUT, LAYOUT, st.sampled_from(["mm", "bias", "matrix", "scaled"]))
def test_a_product_is_the_plain_one(rows, inner, columns, left, right, added, kind):
    a, b = left(rows, inner), right(inner, columns)
    if kind == "mm":
        counts = compare(torch.mm, a, b)
        assert counts["matrix products"] or min(rows, inner, columns) == 1 or a.is_neg() or b.is_neg()
    else:
        bias, options = (
            added(*[rows] * (kind == "matrix"), columns),
            {"beta": 0.5, "alpha": 2} if kind == "scaled" else {},
        )
        compare(lambda *tensors: torch.addmm(*tensors, **options), bias, a, b)


def test_what_is_no_dense_float32_product_is_left_alone():
    a = torch.randn(9, 9)
    a[0, :2] = torch.tensor([torch.inf, torch.nan])
    assert compare(torch.mm, a, torch.randn(9, 9))["matrix products"]
    with swapping_everything(), counting_shortcuts() as counts, private.with_own_kernels():
        a.double() @ a.double(), a.to_sparse() @ a, a.to("meta") @ a.to("meta"), a.long() @ a.long()
        with torch.autocast("cpu"):
            assert (a @ a).dtype is torch.bfloat16
        with torch.backends.mkldnn.flags(enabled=False, deterministic=None, **TF32):
            a @ a
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ torch.randn(8, 9)
        with FlopCounterMode(display=False) as counter:
            a.double() @ a.double()
    assert not counts["matrix products"] and counter.get_total_flops() == 2 * 9**3


TF32 = {"allow_tf32": None} if hasattr(torch.backends.mkldnn, "allow_tf32") else {}


@given(st.integers(1, 19), st.integers(4, 11), st.integers(1, 3), st.integers(1, 3), st.booleans(), LAYOUT)
def test_pooling_is_the_plain_one(channels, height, size, stride, ceil_mode, layout):
    x = layout(2, channels, height, 9)
    x = x.relu() if x.is_contiguous() else x  # with ties, which must go to the same place
    counts = compare(lambda x: F.max_pool2d(x, size, stride, size // 2, ceil_mode=ceil_mode), x)
    assert counts["pooling"] or not x.is_contiguous() or channels == 1


@given(
    st.floats(0.01, 0.99), st.sampled_from(["rows", "columns", "gaps"]), st.sampled_from([torch.float32, torch.bool])
)
def test_a_mask_has_the_plain_distribution_and_follows_the_generator(p, layout, dtype):
    mask, generator = LAYOUTS[layout](211, 97).to(dtype), torch.Generator()
    assert swaps._install()
    with counting_shortcuts() as counts, private.with_own_kernels():
        first, again = (mask.bernoulli_(p, generator=generator.manual_seed(1)).double() for _ in range(2))
        other = mask.bernoulli_(p, generator=generator).double()
    error = 5 / math.sqrt(mask.numel())
    assert counts["dropout masks"] == 3 and torch.equal(first, again) and first.unique().tolist() == [0, 1]
    assert first.mean() == pytest.approx(p, abs=error / 2)
    for pair in ((first, other), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(torch.corrcoef(torch.stack([side.flatten() for side in pair]))[0, 1]) < error


X = torch.randn(256, 200, generator=torch.Generator().manual_seed(0))
DATA = X, X[:, :3].argmax(1)


@pytest.fixture
def on_amd(monkeypatch):
    monkeypatch.setattr(products, "is_onednn_quicker", lambda: True)


def wide(forward, **members):
    torch.manual_seed(0)
    return with_forward(forward, a=nn.Linear(200, 400), b=nn.Linear(400, 3), calls=0, **members)


def counting(self, x):
    self.calls += 1
    return self.b(self.a(x).tanh())


@pytest.mark.parametrize("forward", [counting, lambda self, x: self.b(self.a(x).tanh())])
def test_a_fit_with_swaps_gives_the_plain_loops_weights_and_leaves_none_on(forward, on_amd, shortcuts):
    net, seen = wide(forward), []
    twin, look = (
        copy.deepcopy(net),
        fitkit.LambdaCallback(on_optimizer_step=lambda _: seen.append(private.has_own_kernels())),
    )
    fit(model(net, "sgd", lr=0.1), DATA, None, 3, look, batch_size=64, shuffle=False)
    by_hand(twin, optim.SGD(twin.parameters(), 0.1), list(zip(X.split(64), DATA[1].split(64), strict=True)), 3)
    assert_same_weights(net, twin)
    assert shortcuts["matrix products"] >= 24 and not (shortcuts["failed checks"] or any(seen))
    assert bool(shortcuts["replayed steps"]) is (forward is not counting)


def test_other_threads_and_other_cpus_keep_torchs_products(monkeypatch, shortcuts):
    def forward(self, x):
        thread = threading.Thread(target=lambda: seen.append(private.has_own_kernels()))
        thread.start(), thread.join()
        return self.b(self.a(x))

    seen = []
    monkeypatch.setattr(products, "is_onednn_quicker", lambda: False)
    fit(model(wide(forward)), DATA, batch_size=64)
    assert seen == [False] * 4 and not shortcuts["matrix products"]


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_gets_the_same_masks_again(use_reentrant, shortcuts):
    def train(block):
        net = wide(lambda self, x: self.b(block(self.drop, self.a(x))) * (print is not None), drop=nn.Dropout(0.5))
        fit(model(net, "sgd", lr=0.1), DATA, epochs=2, batch_size=64, seed=0)
        return net

    recomputed = train(lambda layer, x: checkpoint(layer, x, use_reentrant=use_reentrant))
    assert shortcuts["dropout masks"] == 16
    assert_same_weights(recomputed, train(lambda layer, x: layer(x)), exactly=True)


def test_a_resume_with_swaps_is_exact(on_amd, shortcuts):
    def train(*callbacks):
        encoder = nn.TransformerEncoderLayer(100, 2, 400, batch_first=True)
        net = wide(lambda self, x: self.b(self.encoder(self.a(x).view(-1, 4, 100)).flatten(1)), encoder=None)
        net.encoder = copy.deepcopy(first.setdefault("encoder", encoder))
        return fit(model(net), DATA, DATA, 4, callbacks, batch_size=64, seed=0)

    first = {}
    with pytest.raises(KeyboardInterrupt):
        train(fitkit.Checkpoint("run.pt"), Interrupt(3))
    assert train(fitkit.Checkpoint("run.pt", resume=True)) == train()
    assert shortcuts["matrix products"] and shortcuts["replayed steps"] and not shortcuts["failed checks"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_function_that_the_user_compiled_is_compiled_once(on_amd):
    graphs = []
    product = torch.compile(F.linear, backend=lambda graph, inputs: graphs.append(graph) or graph)
    net = wide(lambda self, x: self.b(product(x, self.a.weight).tanh()))
    plain = wide(lambda self, x: self.b(F.linear(x, self.a.weight).tanh()))
    for each in (net, plain):
        fit(model(each, "sgd", fast=each is net), DATA, epochs=2, batch_size=64, seed=0)
    assert_same_weights(net, plain)
    assert len(graphs) <= 1
