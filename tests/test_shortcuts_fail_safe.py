"""Code that other people write, on which a shortcut once went wrong. The plain loop is always right."""

import copy
import random

import pytest
import torch
from support import Script, assert_same_weights, batches, by_hand, classes, fit, model, network, with_forward
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import fitkit
from fitkit import LambdaCallback

X, y = DATA = classes(96)
PICTURES = torch.randn(96, 1, 6, 6, generator=torch.Generator().manual_seed(0))


def assert_like_the_loop(net, data=DATA, loss=F.cross_entropy, make=lambda p: optim.SGD(p, 0.05), epochs=4, **options):
    """Fits `net`, and a copy of it by hand, on the same slices of `data`."""
    twin, fitted = copy.deepcopy(net), model(net, make, loss, **options)
    random.seed(0)
    fit(fitted, data, None, epochs, batch_size=8, shuffle=False)
    random.seed(0)
    by_hand(twin, make(twin.parameters()), FreshBatches(*data), epochs, loss)
    assert_same_weights(fitted, twin)
    return fitted


class FreshBatches:
    def __init__(self, *arrays, augment=lambda x, y: (x, y)):
        self.arrays, self.augment = arrays, augment

    def __iter__(self):
        return (self.augment(x.clone(), y) for x, y in batches(*self.arrays, size=8))


INDEXES = {
    "list": lambda out, lengths: out[torch.arange(len(out)), [n - 1 for n in lengths]],
    "tuple": lambda out, lengths: out[range(len(out)), tuple(lengths - 1)],
    "nested list": lambda out, lengths: out[:, [[lengths[0] - 1]]][:, 0, 0],
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_a_list_of_tensors_is_not_frozen_as_an_index(index, shortcuts):
    """The lengths are sorted, so many batches in a row have the same ones."""
    net = with_forward(lambda self, x, lengths: index(self.b(x), lengths))
    inputs = torch.randn(3200, 4, 5), torch.arange(3200) // 800 + 1
    expected = torch.cat([net(*part) for part in batches(*inputs, size=32)])
    torch.testing.assert_close(model(net).predict(inputs), expected)
    assert shortcuts["recordings refused"] and not shortcuts["replayed evaluations"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_augment_may_set_a_number_that_the_loss_reads(accumulate, shortcuts):
    share, seen = 1.0, []

    def loss(output, target):
        return share * F.cross_entropy(output, target) + (1 - share) * F.cross_entropy(output, target.roll(1))

    def mixup(x, target):
        nonlocal share
        seen.append(share := random.random() if len(seen) % 12 == 11 else 1.0)
        return share * x + (1 - share) * x.roll(1, 0), target

    random.seed(0)
    fitted = model(
        network(), "sgd", loss, lr=0.1, accumulate=accumulate, augment=lambda b: fitkit.Batch(*mixup(b.x, b.y))
    )
    fit(fitted, DATA, epochs=3, batch_size=8, shuffle=False)
    assert shortcuts["replayed steps"] > 15 and len(set(seen)) == 4

    random.seed(0), seen.clear()
    net = network()
    optimizer = optim.SGD(net.parameters(), 0.1)
    for number, (x, target) in enumerate(batches(X, y, size=8) * 3, start=1):
        (loss(net(mixup(x, target)[0]), target) / accumulate).backward()
        if number % accumulate == 0:
            optimizer.step(), optimizer.zero_grad()
    assert_same_weights(fitted, net)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_augment_may_attack_the_module(accumulate, shortcuts):
    def attack(net, x, target):
        x = x.clone().requires_grad_()
        F.cross_entropy(net(x), target, reduction="sum").backward()
        net.zero_grad()
        return (x + 0.1 * x.grad.sign()).detach(), target

    ours, net = network(), network()
    fitted = model(ours, "sgd", lr=0.1, accumulate=accumulate, augment=lambda b: fitkit.Batch(*attack(ours, b.x, b.y)))
    fit(fitted, DATA, epochs=3, batch_size=8, shuffle=False)
    optimizer = optim.SGD(net.parameters(), 0.1)
    for _ in range(3):
        by_hand(net, optimizer, (attack(net, *pair) for pair in batches(X, y, size=8 * accumulate)), 1)
    assert_same_weights(fitted, net)
    assert shortcuts["replayed steps"] > 25


@pytest.mark.parametrize("fast", [True, False])
def test_accumulation_weighs_batches_as_augment_leaves_them(fast):
    def keep_some(batch):
        kept = batch.x[:, 0] > -0.8
        return fitkit.Batch(batch.x[kept], batch.y[kept])

    small, large = (
        model(network(), "sgd", lr=0.1, l1=0.01, augment=keep_some, accumulate=n, fast=fast) for n in (3, 1)
    )
    fit(small, DATA, epochs=2, batch_size=8, shuffle=False), fit(large, DATA, epochs=2, batch_size=24, shuffle=False)
    assert_same_weights(small, large)


class Reassigning(optim.SGD):
    def step(self, closure=None):
        loss = closure and closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad
        return loss


def test_an_optimizer_may_give_the_weights_new_memory(shortcuts):
    fitted, net = model(optimizer=Reassigning, accumulate=6), network()
    fit(fitted, DATA, epochs=3, batch_size=4, shuffle=False)
    by_hand(net, Reassigning(net.parameters()), batches(X, y, size=24), 3)
    assert_same_weights(fitted, net)
    assert shortcuts["replayed steps"]


def test_a_parameter_outside_the_module_gets_its_gradient(shortcuts):
    def train(run):
        scale = nn.Parameter(torch.ones(()))
        own = optim.SGD([scale], 0.1)
        run(lambda output, target: F.cross_entropy(output * scale, target), lambda *_: (own.step(), own.zero_grad()))
        return scale.item()

    def ours(loss, step):
        fit(model(loss=loss), DATA, None, 4, LambdaCallback(on_train_batch_end=step), batch_size=8, shuffle=False)

    net = network()
    expected = train(lambda loss, step: by_hand(net, optim.Adam(net.parameters()), FreshBatches(X, y), 4, loss, step))
    assert train(ours) == pytest.approx(expected) != 1 and shortcuts["fused updates"]


def rows_seen(loader, edit, hook, fast):
    """The first feature numbers the rows."""
    seen = []
    fitted = model(network(batch_norm=True), fast=fast, augment=lambda b: seen.append(b.x[:, 0].tolist()) or b)
    fit(
        fitted,
        loader,
        None,
        3,
        LambdaCallback(**{hook: lambda number, _: number == fitted.epoch == 2 and edit(loader)}),
    )
    return seen


LOADER_EDITS = {
    "other indices": lambda loader: setattr(loader.dataset, "indices", torch.arange(50, 74)),
    "indices in place": lambda loader: loader.dataset.indices.reverse(),
    "inner data set": lambda loader: setattr(loader.dataset, "dataset", list(zip(-X, y, strict=True))),
    "tensors": lambda loader: setattr(loader.dataset.dataset, "tensors", (X * 2, y)),
    "a tensor's memory": lambda loader: setattr(loader.dataset.dataset.tensors[0], "data", X * 3),
    "values": lambda loader: loader.dataset.dataset.tensors[0].numpy().fill(7),
    "collate_fn": lambda loader: setattr(
        loader, "collate_fn", lambda rows: torch.utils.data.default_collate(rows[::-1])
    ),
}
BETWEEN_EPOCHS = {
    "more indices": lambda loader: loader.dataset.indices.extend(range(80, 89)),
    "batch size": lambda loader: setattr(loader.batch_sampler, "batch_size", 6),
}


@pytest.mark.parametrize(
    ("edit", "hook"),
    [(edit, hook) for edit in LOADER_EDITS for hook in ("on_epoch_end", "on_train_batch_begin")]
    + [(edit, "on_epoch_end") for edit in BETWEEN_EPOCHS],
)
def test_a_loader_is_read_as_arrays_only_while_it_is_the_same(edit, hook, shortcuts):
    def run(change, fast):
        torch.manual_seed(0)
        numbered = X.double().index_copy(1, torch.tensor([0]), torch.arange(96.0).double()[:, None])
        loader = DataLoader(Subset(TensorDataset(numbered.float(), y), list(range(24))), 4, shuffle=True)
        return rows_seen(loader, change, hook, fast)

    change = (LOADER_EDITS | BETWEEN_EPOCHS)[edit]
    assert run(change, True) == run(change, False) != run(lambda loader: None, False)
    assert shortcuts["passes of a loader as arrays"] >= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fast", [True, False])
def test_arrays_edited_in_place_show_in_the_next_batch(fast, dtype):
    features, seen = torch.zeros(32, 5, dtype=dtype).numpy(), []
    fitted = model(fast=fast, augment=lambda batch: seen.append(batch.x[0, 0].item()) or batch)
    edit = LambdaCallback(on_optimizer_step=features.fill)
    fit(fitted, (features, y[:32]), None, 2, edit, batch_size=8)
    assert seen == list(range(8))


def test_noise_added_through_numpy_does_not_pile_up(shortcuts):
    def add(x, target):
        x.numpy()[:] += 0.5
        return x, target

    before = X.clone()
    fitted, net = model(augment=lambda batch: fitkit.Batch(*add(batch.x, batch.y))), network()
    fit(fitted, DATA, epochs=4, batch_size=8, shuffle=False)
    by_hand(net, optim.Adam(net.parameters()), FreshBatches(X, y, augment=add), 4)
    assert_same_weights(fitted, net)
    assert torch.equal(X, before) and shortcuts["replayed steps"]


class RarelyDoubled:
    def _conv_forward(self, x, weight, bias):
        return F.conv1d(x, weight * (2 if random.random() < 0.1 else 1), bias)


class MixedIn(RarelyDoubled, nn.Conv1d):
    pass


class Grandchild(MixedIn):
    pass


class WithProperty(nn.LeakyReLU):
    negative_slope = property(lambda self: float(random.random() < 0.1), lambda self, value: None)


def patched_instance():
    layer = nn.Conv1d(1, 1, 3)
    layer._conv_forward = lambda x, weight, bias: F.conv1d(x, weight * (2 if random.random() < 0.1 else 1), bias)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: MixedIn(1, 1, 3),
        lambda: Grandchild(1, 1, 3),
        lambda: nn.Sequential(nn.Conv1d(1, 1, 3), WithProperty()),
        patched_instance,
    ],
)
def test_whatever_torchs_own_forward_reaches_is_inspected(make, shortcuts):
    assert_like_the_loop(nn.Sequential(make(), nn.Flatten()), (X[:, None], y))
    assert shortcuts["fused updates"] and not shortcuts["replayed steps"]


@pytest.mark.parametrize(("owner", "name"), [(F, "relu"), (nn.ReLU, "forward")])
@pytest.mark.parametrize("from_epoch", [0, 2])
def test_a_patched_torch_function_is_noticed(owner, name, from_epoch, monkeypatch, shortcuts):
    def relu(*arguments, **options):
        return arguments[-1].clamp(min=0) * (2 if random.random() < 0.1 else 1)

    def train(fast):
        patch = lambda epoch=0, logs=None: epoch == from_epoch and patches.setattr(owner, name, relu)  # noqa: E731
        with monkeypatch.context() as patches:
            random.seed(0), patch()
            fit(fitted := model(fast=fast), DATA, None, 4, LambdaCallback(on_epoch_end=patch), batch_size=8, seed=0)
        return fitted

    assert_same_weights(train(True), train(False))
    assert bool(shortcuts["replayed steps"]) is bool(from_epoch) and not shortcuts["failed checks"]


@pytest.mark.parametrize(
    "make",
    [
        lambda data: DataLoader(Subset(data, range(1, 95)), 8, shuffle=True),
        lambda data: DataLoader(data, 8, sampler=SubsetRandomSampler(range(1, 95))),
        lambda data: DataLoader(data, 8, sampler=WeightedRandomSampler([0, *[1] * 94, 0], 50)),
        lambda data: DataLoader(Subset(data, range(1, 96)), 10, drop_last=True),
    ],
)
def test_only_the_rows_that_a_loader_yields_are_checked(make, shortcuts):
    features, labels = X.clone(), y.clone()
    features[[0, 95]], labels[[0, 95]] = torch.nan, 7
    runs = [model(fast=fast) for fast in (True, False)]
    for fitted in runs:
        train, val = (make(TensorDataset(features, labels)) for _ in range(2))
        fit(fitted, train, None if val.drop_last else val, 2, seed=0)  # validation drops no row
    assert_same_weights(*runs)
    assert shortcuts["passes of a loader as arrays"] == (2 if val.drop_last else 4)
    features[41, 2] = torch.inf
    with pytest.raises(ValueError, match="inf at row 41, column 2"):
        fit(model(), make(TensorDataset(features, labels)))


def test_a_bad_label_that_comes_into_a_subset_is_refused():
    subset = Subset(TensorDataset(X, y.index_fill(0, torch.tensor([95]), 7)), list(range(32)))
    swap = LambdaCallback(on_epoch_end=lambda *_: subset.indices.__setitem__(0, 95))
    with pytest.raises(ValueError, match="got label 7"):
        fit(model(), subset, None, 2, swap, batch_size=4)


@pytest.mark.parametrize("fast", [True, False])
def test_forward_may_add_to_the_batch_itself(fast, shortcuts):
    def forward(self, x):
        x += self.position
        return self.b(x)

    assert_like_the_loop(with_forward(forward, position=nn.Parameter(torch.ones(5))), fast=fast)
    assert bool(shortcuts["replayed steps"]) is fast


def test_a_metric_gets_a_convolutions_output_in_the_usual_layout(shortcuts):
    net, target = nn.Conv2d(1, 2, 3, padding=1), PICTURES.repeat(1, 2, 1, 1)
    error = lambda output, target: (output.view(-1) - target.view(-1)).abs().mean()  # noqa: E731
    fitted = model(net, loss=lambda output, target: -(output.sigmoid() * target).mean(), metrics=[error])
    history = fit(fitted, (PICTURES, target), (PICTURES, target), 4, batch_size="full")
    assert history["val_metric"][-1] == pytest.approx(F.l1_loss(net(PICTURES), target).item())
    assert shortcuts["replayed steps"] and shortcuts["replayed evaluations"]


LAYOUTS = {
    "permuted input": lambda self, x: self.b(
        self.a(x.view(-1, 6, 6, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).view(-1, 72)
    ),
    "mixed layouts": lambda self, x: self.b((self.other + self.a(x)).permute(0, 2, 3, 1).view(-1, 72)),
}


@pytest.mark.parametrize("forward", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_that_the_user_relies_on_is_kept(forward, shortcuts):
    other = nn.Buffer(torch.randn(8, 6, 6, 2).permute(0, 3, 1, 2))
    assert_like_the_loop(
        with_forward(forward, a=nn.Conv2d(1, 2, 3, padding=1), b=nn.Linear(72, 3), other=other), (PICTURES, y)
    )
    assert shortcuts["replayed steps"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("form", [TensorDataset, lambda codes, y: TensorDataset(codes[:], y), lambda *arrays: arrays])
def test_data_that_is_a_parameter_trains(form, accumulate):
    ours = with_forward(lambda self, x: self.b(x), codes=nn.Parameter(X.clone()))
    net = copy.deepcopy(ours)
    fitted = model(ours, "sgd", lr=0.5, accumulate=accumulate)
    fit(fitted, form(ours.codes, y), epochs=3, batch_size=8, shuffle=False)
    by_hand(net, optim.SGD(net.parameters(), 0.5), DataLoader(TensorDataset(net.codes, y), 8 * accumulate), 3)
    assert_same_weights(fitted, net)
    assert not torch.equal(ours.codes, X)


def test_features_that_still_have_their_graph_are_only_data():
    backbone = nn.Linear(5, 5)
    for data in ((backbone(X), y), TensorDataset(backbone(X), y)):
        assert fit(model(), data, epochs=2).stop_reason == "completed" and backbone.weight.grad is None


@pytest.mark.parametrize(
    ("scale", "make"),
    [
        (1e-15, lambda p: optim.Adam(p, 0.01, eps=1e-30)),
        (1e-15, lambda p: optim.RMSprop(p, 0.001, eps=1e-30)),
        (1e-30, lambda p: optim.SGD(p, 1e28, momentum=0.9)),
        (1e-30, lambda p: optim.Rprop(p, 0.001)),
    ],
)
def test_tiny_values_that_count_are_not_flushed(scale, make):
    assert_like_the_loop(nn.Linear(5, 3), loss=lambda *pair: F.cross_entropy(*pair) * scale, make=make, epochs=6)


def test_an_overridden_train_may_change_what_forward_reads(shortcuts):
    def train(self, mode=True):
        self.factor *= 0.9 if mode and not self.training else 1
        return nn.Module.train(self, mode)

    runs = []
    for fast in (True, False):
        torch.manual_seed(0)
        net = with_forward(lambda self, x: self.b(x) * self.factor, factor=1.0)
        type(net).train = train
        runs.append(fitted := model(net, fast=fast))
        fit(fitted, DATA, DATA, 4, batch_size=8)
    assert_same_weights(*runs)
    assert net.factor < 0.7 and shortcuts["replayed steps"] and not shortcuts["failed checks"]


def test_a_metric_may_change_what_forward_reads(shortcuts):
    def train(fast):
        def metric(output, target):
            net.factor = 1 / (1 + output.abs().mean().item())
            return net.factor

        torch.manual_seed(0)
        net = with_forward(lambda self, x: self.b(x) * self.factor, factor=1.0)
        fit(fitted := model(net, metrics=[metric], fast=fast), DATA, epochs=4, batch_size=8)
        assert net.factor < 0.9
        return fitted

    assert_same_weights(train(True), train(False))
    assert shortcuts["replayed steps"] and not shortcuts["failed checks"]


def test_the_users_code_sees_the_usual_number_of_threads(shortcuts):
    seen, threads = set(), torch.get_num_threads()
    note = lambda value, *_: seen.add(torch.get_num_threads()) or value  # noqa: E731
    fit(
        model(augment=note), DATA, DATA, 2, LambdaCallback(on_validation_end=note, on_optimizer_step=note), batch_size=8
    )
    assert seen == {threads} and shortcuts["replayed steps"]


def test_a_hook_may_look_at_the_data_before_it_changes_it(shortcuts):
    def train(fast):
        def look_then_edit(epoch, logs):
            rows = sum(len(batch.x) for batch in fitted.fit_state.train_batches())
            subset.indices = list(range(rows + 8))

        subset, fitted = Subset(TensorDataset(X, y), list(range(40))), model(fast=fast)
        fit(fitted, subset, None, 3, LambdaCallback(on_epoch_begin=look_then_edit), batch_size=8, seed=0)
        assert len(subset) == 64
        return fitted

    assert_same_weights(train(True), train(False))
    assert shortcuts["passes of a loader as arrays"]


@pytest.mark.parametrize("form", [TensorDataset, lambda *arrays: arrays])
def test_data_that_lies_in_the_modules_own_memory_follows_each_update(form, shortcuts):
    ours = with_forward(lambda self, x: self.b(x + self.table.mean(0)), table=nn.Parameter(X.clone()))
    net = copy.deepcopy(ours)
    fit(
        model(ours, "sgd", lr=0.5, weight_decay=0.1),
        form(ours.table.detach(), y),
        epochs=2,
        batch_size=8,
        shuffle=False,
    )
    by_hand(net, optim.SGD(net.parameters(), 0.5, weight_decay=0.1), FreshBatches(net.table.detach(), y), 2)
    assert_same_weights(ours, net)
    assert shortcuts["replayed steps"]


def test_batch_norm_statistics_that_are_parameters_move_once_in_a_step(shortcuts):
    net = network(batch_norm=True)
    for name in ("running_mean", "running_var"):
        setattr(net[1], name, nn.Parameter(getattr(net[1], name), requires_grad=False))
    assert_like_the_loop(net)
    assert shortcuts["replayed steps"] and shortcuts["passed checks"]


def test_a_convolutions_output_may_be_broadcast_to_five_axes(shortcuts):
    forward = lambda self, x: self.b((self.a(x) * self.gates).view(2, len(x), -1).sum(0))  # noqa: E731
    members = {
        "a": nn.Conv2d(1, 2, 3, padding=1),
        "b": nn.Linear(72, 3),
        "gates": nn.Parameter(torch.rand(2, 1, 1, 1, 1)),
    }
    assert_like_the_loop(with_forward(forward, **members), (PICTURES, y))
    assert shortcuts["replayed steps"]


BY_BATCH_SIZE = {
    "the user's size": lambda self, x: self.b(x * 2 if len(x) == 8 else x),
    "the last batch": lambda self, x: self.b(x * 2 if len(x) < 4 else x),
    "a rare column": lambda self, x: self.b(x + (x[:, :1] > 40) / x.shape[0]),
}


@pytest.mark.parametrize("forward", BY_BATCH_SIZE.values(), ids=BY_BATCH_SIZE)
def test_batches_are_not_merged_if_forward_depends_on_their_size(forward, shortcuts):
    net, x = with_forward(forward), torch.randn(803, 5).index_fill_(0, torch.tensor([5]), 50)
    torch.testing.assert_close(model(net).predict(x, batch_size=8), torch.cat([net(part) for part in x.split(8)]))
    assert shortcuts["replayed evaluations"] > 90


def transposed(tensor):
    return tensor.T.contiguous().T


def move_between_groups(fitted, patch):
    first, second = fitted.optimizer.param_groups
    second["params"].insert(0, first["params"].pop())


def state_of(fitted):
    return fitted.optimizer.state[fitted.module.b.weight]


def scaled_loss(output, target):
    return F.cross_entropy(output, target) * scaled_loss.weight


def twice(method):
    return lambda *arguments: (method(*arguments), method(*arguments))[0]


LATE_EDITS = {
    "gradient's layout": lambda m, patch: setattr(m.module.b.weight, "grad", transposed(m.module.b.weight.grad)),
    "state's layout": lambda m, patch: setattr(state_of(m)["exp_avg"], "data", transposed(state_of(m)["exp_avg"])),
    "step count's memory": lambda m, patch: setattr(state_of(m)["step"], "data", torch.zeros(())),
    "group": move_between_groups,
    "optimizer's class": lambda m, patch: patch.setattr(optim.Adam, "step", twice(optim.Adam.step)),
    "function's attribute": lambda m, patch: patch.setattr(scaled_loss, "weight", -1.0),
    "parameter's attribute": lambda m, patch: setattr(m.module.b.bias, "factor", 3.0),
    "tensor's method": lambda m, patch: patch.setattr(torch.Tensor, "tanh", lambda self: self * 2),
    "data set's class": lambda m, patch: patch.setattr(
        TensorDataset, "__getitem__", lambda self, row: (-X[row], y[row])
    ),
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("edit", LATE_EDITS)
def test_an_edit_in_an_unusual_place_takes_effect(edit, monkeypatch, shortcuts):
    def train(fast):
        torch.manual_seed(0)
        net = with_forward(lambda self, x: self.b(self.a(x).tanh()) * self.b.bias.factor * self.factor, factor=1.0)
        net.b.bias.factor = scaled_loss.weight = 1.0
        make = lambda p: optim.Adam([{"params": p[:2], "lr": 0.0}, {"params": p[2:]}], 0.02)  # noqa: E731
        fitted, fired = model(net, make, scaled_loss, accumulate=2, fast=fast), []
        with monkeypatch.context() as patch:
            late = lambda batch, logs: (fitted.epoch, batch) == (3, 3) and fired.append(LATE_EDITS[edit](fitted, patch))  # noqa: E731
            fit(fitted, TensorDataset(X, y), None, 4, LambdaCallback(on_train_batch_end=late), batch_size=8)
        assert fired
        return fitted

    assert_same_weights(train(True), train(False))
    assert shortcuts["replayed steps"] and shortcuts["fused updates"] and not shortcuts["failed checks"]


def test_a_gradient_may_turn_sparse(shortcuts):
    def forward(self, ids):
        return self.a(ids).mean(1) + (self.a.weight.sum() / 100 if len(ids) == 8 else 0)

    net = with_forward(forward, a=nn.Embedding(9, 3, sparse=True))
    assert_like_the_loop(net, (torch.randint(9, (92, 4)), y[:92]))
    assert shortcuts["fused updates"]


def test_a_cache_that_goes_by_a_parameters_version_sees_each_update(shortcuts):
    def forward(self, x):
        if self.version != self.b.weight._version:
            self.version, self.norm = self.b.weight._version, self.b.weight.norm().item()
        return self.b(x) / self.norm

    assert_like_the_loop(with_forward(forward, version=None))
    assert shortcuts["fused updates"]


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(reduction="sum")])
def test_the_penalty_counts_once_in_an_update_that_is_only_partly_replayed(loss, shortcuts):
    def train(fast):
        fitted = model(network(), "sgd", loss, lr=0.02, l1=0.1, accumulate=3, fast=fast)
        hook = lambda batch, logs: batch == 8 and fitted.module.register_forward_hook(lambda *_: None)  # noqa: E731
        fit(fitted, DATA, None, 1, LambdaCallback(on_train_batch_end=hook), batch_size=8, seed=0)
        return fitted

    assert_same_weights(train(True), train(False))
    assert shortcuts["replayed steps"]


def test_the_best_weights_are_restored_to_a_buffer_that_is_an_expanded_tensor():
    level = torch.ones(1)
    net = with_forward(lambda self, x: self.b(x + self.offset), offset=nn.Buffer(level.expand(5)))
    callbacks = [LambdaCallback(on_epoch_begin=lambda epoch, logs: level.fill_(epoch)), script := Script([2, 1, 3])]
    fit(model(net), DATA, DATA, 3, [*callbacks, fitkit.EarlyStopping(patience=1)])
    assert_same_weights(net, script.weights[2], exactly=True)
    assert level == 2
