"""Each shortcut gives the weights of `fast=False`, and what it cannot handle still trains correctly."""

import copy
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_weights, classes, fit, model, network, with_forward
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import fitkit
from fitkit import LambdaCallback
from fitkit.accel import trace_cache
from fitkit.accel.cuda_graph import can_be_graph
from fitkit.accel.masks import Masks
from fitkit.accel.recorder import Recorder
from fitkit.accel.sources import ReadAhead

X, y = DATA = classes(44)
PICTURES, IDS = torch.randn(44, 2, 8, 8), torch.randint(9, (44, 6))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
SCALE = 1.0


def both_ways(net, x=X, device="cpu", prepare=lambda fitted: (), optimizer="sgd", data=None, **options):
    runs = []
    for fast in (True, False):
        torch.manual_seed(0), random.seed(0)
        fitted = fitkit.Model(copy.deepcopy(net), device)
        fitted.compile(optimizer, **{"loss": "cross_entropy", "lr": 0.05, "momentum": 0.5, **options}, fast=fast)
        history = fit(fitted, data or (x, y), (x, y), 5, prepare(fitted) or (), batch_size=8)
        runs.append((fitted, history))
    (fast, fast_history), (plain, plain_history) = runs
    assert_same_weights(fast, plain)
    for name in plain_history:
        assert dict(fast_history.points(name)) == pytest.approx(dict(plain_history.points(name)), rel=1e-4)
    return fast, plain


def cnn(forward):
    layers = {"a": nn.Conv2d(2, 4, 3, padding=1), "c": nn.Conv2d(4, 4, 3, padding=1), "b": nn.Linear(64, 3)}
    return with_forward(forward, norm=nn.BatchNorm2d(4), groups=nn.GroupNorm(2, 4), **layers), PICTURES


def residual(self, x):
    hidden = F.relu(self.norm(self.a(x)), inplace=True)
    hidden = self.c(hidden).add_(hidden)
    return self.b(F.max_pool2d(self.groups(hidden).relu(), 2).view(x.size(0), -1))


def writes_through_a_view(self, x):
    hidden = F.max_pool2d(self.a(x), 2) * 1
    hidden.view(-1, 64)[:, :20] = 0
    return self.b(F.relu(hidden).flatten(1))


def changes_relu_before_pooling(self, x):
    before = self.a(x)
    hidden = before.relu()
    before += 1
    return self.b((F.max_pool2d(hidden, 2) + F.max_pool2d(before, 2)).flatten(1))


def adds_into_a_view(self, x):
    total = x.new_zeros(len(x), 8, 8, 8)
    top = total[:, :4]
    top += self.a(x)
    top *= 2
    return self.b(F.max_pool2d(total[:, 2:6], 2).flatten(1))


def pools_what_has_no_gradient(self, x):
    hidden = self.a(x)
    with torch.no_grad():
        hidden = hidden.relu()
    return self.b(F.max_pool2d(hidden, 2).flatten(1))


def warms_up(self, x):
    return self.b(x) * self.calls.add_(1).clamp(max=40) / 40


def gated(self, x):
    first, second = torch.cat([self.a(x), x], dim=1).chunk(2, dim=1)
    return self.b(F.gelu(first) * torch.sigmoid(second) / math.sqrt(2) + self.shift[[0, 0, 1, 1, 2]])


def sequence(layer):
    def forward(self, ids):
        hidden = self.layer(self.a(ids))
        return self.b((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))

    return with_forward(forward, a=nn.Embedding(9, 4, padding_idx=0), layer=layer, b=nn.Linear(4, 3)), IDS


RECORDABLE = {
    "dense": (network(), X),
    "batch norm": (network(batch_norm=True), X),
    "activations": (nn.Sequential(nn.Linear(5, 6), nn.LayerNorm(6), nn.PReLU(), nn.SiLU(), nn.GLU(), nn.Tanh()), X),
    "gated": (with_forward(gated, shift=nn.Parameter(torch.ones(3))), X),
    "spectral norm": (nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)), X),
    "tied": (with_forward(lambda self, x: self.b(F.linear(self.a(x), self.a.weight.t()))), X),
    "unused layer": (with_forward(lambda self, x: self.b(x)), X),
    "mixes rows": (with_forward(lambda self, x: self.b(x - x.mean(0))), X),
    "scales by the batch": (with_forward(lambda self, x: self.b(x / x.abs().max())), X),
    "runs along the batch": (with_forward(lambda self, x: self.b(x.cumsum(0))), X),
    "sorts": (with_forward(lambda self, x: self.b(self.a(x).sort(1).values + torch.fft.fft(x).abs())), X),
    "solves": (
        with_forward(lambda self, x: self.b(torch.linalg.solve(self.a.weight + 3 * torch.eye(5).to(x), x.t()).t())),
        X,
    ),
    "counts rows": (with_forward(lambda self, x: self.b(x) * len(x) / 8), X),
    "draws noise": (with_forward(lambda self, x: self.b(x + torch.randn_like(x) * self.training)), X),
    "cnn": cnn(lambda self, x: self.b(F.max_pool2d(F.relu(self.a(x)), 2).view(-1, 64))),
    "residual cnn": cnn(residual),
    "write through a view": cnn(writes_through_a_view),
    "write before pooling": cnn(changes_relu_before_pooling),
    "large embedding batch": (sequence(nn.Identity())[0], IDS.repeat(1, 100)),
    "add into a view": cnn(adds_into_a_view),
    "no_grad before pooling": cnn(pools_what_has_no_gradient),
    "keywords": cnn(lambda self, x: self.b(torch.tanh(input=F.max_pool2d(self.a(x), 2)).view(-1, 64))),
    "counts in a buffer": (with_forward(warms_up, calls=nn.Buffer(torch.zeros(()))), X),
    "largest batch": (with_forward(lambda self, x: self.b(x + self.h[: len(x)]), h=nn.Buffer(torch.ones(32, 5))), X),
    "transformer": sequence(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)),
    "lstm": sequence(nn.LSTM(4, 4, batch_first=True)),
    "gru": sequence(nn.GRU(4, 4, num_layers=2, batch_first=True)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RECORDABLE)
def test_a_recorded_step_gives_the_plain_weights(name, device, shortcuts):
    net, x = RECORDABLE[name]
    fast, plain = both_ways(net, x, device, metrics=["accuracy"], weight_decay=0.01)
    assert (shortcuts["replayed steps"] >= 20 and not shortcuts["failed checks"]) or (
        name in ("lstm", "gru") and device == "cuda"
    )
    many = x.repeat(15, *[1] * (x.ndim - 1))
    torch.testing.assert_close(fast.predict(many), plain.predict(many), atol=1e-4, rtol=1e-4)


FOR_GRAPHS = {
    "batch norm": (RECORDABLE["batch norm"], True),
    "residual cnn": (RECORDABLE["residual cnn"], True),
    "masks with a number": ((with_forward(lambda self, x: self.b(x.masked_fill(x > 0, 1.0))), X), True),
    "sorts": (RECORDABLE["sorts"], False),
    "draws on the host": ((with_forward(lambda self, x: self.b(x * torch.rand(()))), X), False),
    "sends from the host": ((with_forward(lambda self, x: self.b(x + torch.zeros(1).to(x.device))), X), False),
    "masks with a buffer": (
        (with_forward(lambda self, x: self.b(x.masked_fill(x > 0, self.fill)), fill=nn.Buffer(torch.ones(()))), X),
        False,
    ),
}


@pytest.mark.parametrize("name", FOR_GRAPHS)
def test_only_work_that_stays_on_the_device_may_go_into_a_cuda_graph(name):
    """The meta device stands in for a GPU: like one, it is not the host."""
    (net, x), expected = copy.deepcopy(FOR_GRAPHS[name])
    net, x, target = net.to("meta"), x.to("meta"), y.to("meta")
    with Recorder([x, target], [*net.parameters(), *net.buffers()]) as recorder:
        F.cross_entropy(net(x), target).backward()
    assert can_be_graph(recorder.finish([p.grad for p in net.parameters()]), x.device) is expected


def test_a_backward_that_writes_to_its_gradient_spoils_no_later_step():
    class Halving(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient.mul_(0.5))

    halved = model(optimizer="sgd", loss=lambda *pair: Halving.apply(F.cross_entropy(*pair)), lr=0.2)
    plain = model(optimizer="sgd", lr=0.1)
    for fitted in (halved, plain):
        fit(fitted, DATA, epochs=2, seed=0)
    assert_same_weights(halved, plain)


def test_an_output_edited_in_place_is_what_predict_returns():
    def forward(self, x):
        hidden = self.a(x)
        hidden.clamp_(0, 1)
        return hidden

    net, many = cnn(forward)[0], PICTURES.repeat(30, 1, 1, 1)
    torch.testing.assert_close(model(net).predict(many), net(many))


def test_attention_keeps_its_own_path_in_eval_mode(recwarn):
    def forward(self, x):
        tokens = F.max_pool2d(self.a(x), 4).flatten(2)
        return self.encoder(tokens, src_key_padding_mask=torch.arange(4).expand(len(x), 4) > 2).mean(1)

    net, many = cnn(forward)[0], PICTURES.repeat(15, 1, 1, 1)
    net.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    torch.testing.assert_close(model(net).predict(many), model(net, fast=False).predict(many))


def test_rows_that_only_sometimes_mix_are_not_merged():
    x = torch.randn(600, 11).index_fill_(0, torch.tensor([5]), 50)
    net = with_forward(lambda self, x: self.b(x / x.abs().amax(0).clamp(min=4)), b=nn.Linear(11, 3))
    torch.testing.assert_close(model(net).predict(x), model(net, fast=False).predict(x))


def test_independent_rows_are_evaluated_in_large_batches(monkeypatch):
    factors, merged = [], ReadAhead.merged
    monkeypatch.setattr(ReadAhead, "merged", lambda self, factor: factors.append(factor) or merged(self, factor))
    for name in ("batch norm", "gated", "residual cnn", "transformer", "lstm"):
        net, x = RECORDABLE[name]
        model(copy.deepcopy(net)).predict(x.repeat(15, *[1] * (x.ndim - 1)))
    assert len(factors) == 5 and min(factors) > 4


def counts_calls(self, x):
    self.calls += 1
    return self.b(x) * (1 + self.calls % 3)


def keeps_a_list(self, x):
    self.seen.append(1)
    return self.b(x) * (1 + len(self.seen) % 3)


def keeps_a_default(self, x, seen=[]):  # noqa: B006
    seen.append(1)
    return self.b(x) * (1 + len(seen) % 2)


def replaces_data(self, x):
    self.b.weight.data = self.b.weight.data.clamp(-0.3, 0.3)
    return self.b(x)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -random.random() * gradient)


class RandomLinear(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * random.random()


UNRECORDABLE = {
    "item": with_forward(lambda self, x: self.b(x / x.abs().max().item())),
    "tolist": with_forward(lambda self, x: self.b(x * x[0].tolist()[0])),
    "tensor of tensors": with_forward(lambda self, x: self.b(x * torch.tensor([x[0, 0]]).to(x))),
    "boolean mask": with_forward(lambda self, x: self.b(x) * len(x[x > 0]) / 20),
    "python random": with_forward(lambda self, x: self.b(x * (random.random() if self.training else 1))),
    "counts calls": with_forward(counts_calls, calls=0),
    "keeps a list": with_forward(keeps_a_list, seen=[]),
    "keeps a default": with_forward(keeps_a_default),
    "replaces data": with_forward(replaces_data),
    "autograd function": with_forward(lambda self, x: self.b(Reversal.apply(self.a(x)))),
    "own call": RandomLinear(5, 3),
    "cumulative batch norm": nn.Sequential(nn.BatchNorm1d(5, momentum=None), nn.Linear(5, 3)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", UNRECORDABLE)
def test_a_module_that_cannot_be_recorded_trains_correctly(name, device, shortcuts):
    both_ways(UNRECORDABLE[name], device=device)
    assert shortcuts["fused updates"] and not (shortcuts["replayed steps"] or shortcuts["failed checks"])


def test_sparse_gradients_and_half_precision_take_the_optimizers_own_step():
    both_ways(nn.EmbeddingBag(9, 3, sparse=True), IDS, momentum=0)
    runs = [model(network().bfloat16(), "sgd", lr=0.1, fast=fast) for fast in (True, False)]
    for fitted in runs:
        fit(fitted, DATA, epochs=5, seed=0)
    assert_same_weights(*runs)


@pytest.mark.parametrize(("loss", "target"), [("mse", X[:, 0]), ("bce_with_logits", y.clamp(max=1))])
def test_one_output_with_flat_targets_is_replayed(loss, target, shortcuts):
    runs = [model(network(outputs=1), loss=loss, fast=fast) for fast in (True, False)]
    for fitted in runs:
        fit(fitted, (X, target), epochs=3, batch_size=4, seed=0)
    assert_same_weights(*runs)
    assert shortcuts["replayed steps"] > 25


def test_a_random_loss_and_float64_work():
    both_ways(network(), loss=lambda output, target: F.cross_entropy(output, target) * random.random())
    both_ways(network().double(), optimizer="adamw")


def set_scale(value):
    global SCALE
    SCALE = value


CHANGES = {
    "attribute": lambda fitted: setattr(fitted.module, "factor", 0.5),
    "global": lambda fitted: set_scale(2.0),
    "layer": lambda fitted: setattr(fitted.module, "act", nn.Tanh()),
    "layer option": lambda fitted: setattr(fitted.module.act, "negative_slope", 0.5),
    "freeze": lambda fitted: fitted.module.a.requires_grad_(False),
    "data": lambda fitted: setattr(fitted.module.b.weight, "data", fitted.module.b.weight.data * 0.5),
    "layout": lambda fitted: setattr(fitted.module.b.weight, "data", fitted.module.b.weight.data.T.contiguous().T),
    "forward hook": lambda fitted: fitted.module.a.register_forward_hook(lambda _, x, out: out * random.random()),
    "gradient hook": lambda fitted: fitted.module.a.weight.register_hook(lambda grad: grad * random.random()),
    "optimizer hook": lambda fitted: fitted.optimizer.register_step_pre_hook(lambda *_: fitted.module.b.zero_grad()),
    "group": lambda fitted: fitted.optimizer.param_groups[0].update(lr=0.2),
    "reload": lambda fitted: fitted.optimizer.load_state_dict(copy.deepcopy(fitted.optimizer.state_dict())),
    "clear": lambda fitted: fitted.optimizer.state.clear(),
    "zero_grad": lambda fitted: fitted.module.zero_grad(),
    "settings": lambda fitted: fitted.set(l1=0.01, label_smoothing=0.3, weight_decay={"a": 0.1}),
}


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("device", DEVICES)
def test_a_change_by_a_callback_takes_effect(change, hook, device, shortcuts):
    replays_before_the_change = []

    def prepare(fitted):
        def perhaps_change(number, logs):
            if number == fitted.epoch == 3:
                replays_before_the_change.append(shortcuts["replayed steps"])
                CHANGES[change](fitted)

        set_scale(1.0)
        return LambdaCallback(**{hook: perhaps_change})

    net = with_forward(
        lambda self, x: self.b(self.act(self.a(x))) * self.factor * SCALE, factor=1.0, act=nn.LeakyReLU()
    )
    both_ways(net, device=device, prepare=prepare, optimizer="adam" if hook == "on_epoch_end" else "sgd")
    assert len(replays_before_the_change) == 2 and replays_before_the_change[0] and not shortcuts["failed checks"]


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_hook_may_keep_the_gradients_that_it_sees(hook, device, shortcuts):
    kept = []
    keep = lambda fitted: LambdaCallback(**{hook: lambda *_: kept.append(fitted.module[0].weight.grad)})  # noqa: E731
    both_ways(network(), device=device, prepare=keep)
    torch.testing.assert_close(kept[: len(kept) // 2], kept[len(kept) // 2 :])
    assert kept and shortcuts["replayed steps"]


def test_subclasses_keep_their_own_behaviour():
    class SignSGD(optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.sign_()
            super().step()

    class Negated(TensorDataset):
        def __getitem__(self, row):
            return -self.tensors[0][row], self.tensors[1][row]

    class FirstRows(RandomSampler):
        def __iter__(self):
            return iter([0, 1] * 22)

    both_ways(network(), optimizer=SignSGD)
    both_ways(network(), data=Negated(X, y))
    both_ways(network(), data=DataLoader(TensorDataset(X, y), 8, sampler=FirstRows(y)))


def test_one_tensor_as_both_input_and_target_does_not_fool_the_recording(shortcuts):
    data = [(x, x) for x in X[:32].split(8)] + [(X[32:40], -X[32:40])]
    runs = [model(network(outputs=5), loss="mse", fast=fast) for fast in (True, False)]
    for fitted in runs:
        fit(fitted, data, epochs=2)
    assert_same_weights(*runs)
    assert shortcuts["replayed steps"]


@pytest.mark.parametrize("name", ["dense", "residual cnn"])
def test_a_recording_changes_no_bit(name, monkeypatch, shortcuts):
    def train():
        net, x = copy.deepcopy(RECORDABLE[name])
        fitted = model(nn.Sequential(nn.Dropout(0.2), net, nn.Dropout(0.3)))
        fit(fitted, (x, y), epochs=4, batch_size=8, seed=0)
        return fitted

    recorded = train()
    monkeypatch.setattr(trace_cache, "FREE_RECORDINGS", 0)
    assert_same_weights(recorded, train(), exactly=True)
    assert shortcuts["recordings"] == 2 and shortcuts["replayed steps"] > 15


@given(rate=st.floats(0.01, 0.99), size=st.integers(200, 301))
def test_masks_have_dropouts_distribution(rate, size):
    masks = Masks()
    masks.key = 1
    suppliers, drawn = [masks.supplier((size,), rate, torch.float32) for _ in range(2)], []
    for _ in range(300):
        masks.next_step()
        drawn.append(torch.stack([supply() for supply in suppliers]))
    values = torch.stack(drawn)
    kept, error = (values > 0).double(), 5 / math.sqrt(values.numel() / 2)
    assert values.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert kept.mean() == pytest.approx(1 - rate, abs=error / 2)
    for pair in ((kept[1:], kept[:-1]), (kept[:, 0], kept[:, 1]), (kept[..., 1:], kept[..., :-1])):
        assert abs(torch.corrcoef(torch.stack([side.flatten() for side in pair]))[0, 1]) < error


@pytest.mark.parametrize("device", DEVICES)
def test_fast_dropout_is_new_at_each_step_and_follows_its_rate(device, shortcuts):
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(2000, 1, bias=False)).to(device)
    fitted = fitkit.Model(net).compile("sgd", lambda output, target: output.sum(), lr=0.0)
    masks = []
    keep = LambdaCallback(on_train_batch_end=lambda *_: masks.append(net[1].weight.grad[0] > 0))
    fit(
        fitted, (torch.ones(10, 2000), torch.ones(10)), None, 2, [keep, fitkit.Schedule(dropout={2: 0.9})], batch_size=1
    )
    masks = torch.stack(masks)
    assert len(masks.unique(dim=0)) == 20 and shortcuts["replayed steps"]
    assert masks.float().view(2, -1).mean(1).tolist() == pytest.approx([0.5, 0.1], abs=0.02)


def test_decay_leaves_no_subnormal_weights():
    def subnormals(fast):
        fitted = model(weight_decay=1e-4, lr=0.01, fast=fast)
        fit(fitted, (X * torch.tensor([1, 1, 1, 0, 0]), y), epochs=45, batch_size=1)
        tensors = [
            *fitted.module.parameters(),
            *(t for state in fitted.optimizer.state.values() for t in state.values()),
        ]
        return sum(((t != 0) & (t.abs() < torch.finfo().tiny)).sum() for t in tensors)

    assert subnormals(fast=True) == 0 < subnormals(fast=False)


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Guards may run"
)  # inside torch's compiler
def test_torch_compile_matches_and_does_not_compile_again_and_again(monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))
    compiled, plain = model(torch_compile=True, metrics=["accuracy"]), model(fast=False)
    for fitted in (compiled, plain):
        fit(fitted, DATA, epochs=3, batch_size=8, seed=0)
    assert_same_weights(compiled, plain)
    assert graphs

    ramp, fitted = fitkit.linear(0.1, 0.5), model(network(0.1), torch_compile=True)
    count = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(graphs=len(graphs)))
    history = fit(fitted, DATA, None, 8, [fitkit.Schedule(dropout=ramp, lr=ramp, l1=ramp), count], batch_size=8)
    assert len(set(history["graphs"][1:])) == 1  # only epoch 2 shows it a first batch, which epoch 1 ran plainly
    history = fit(fitted, DATA, None, 8, [fitkit.Schedule(label_smoothing=ramp), count], batch_size=8)
    assert len(set(history["graphs"][2:])) == 1
    fitted.save("model.pt")
    assert_same_weights(model(network(0.1)).load("model.pt"), fitted, exactly=True)
