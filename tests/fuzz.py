"""Random networks, losses, optimizers, data and edits between steps, each compared with a hand-written loop.

The suite runs a few dozen seeds. `python tests/fuzz.py 0 5000` runs those from 0 up to 5000.
"""

import random
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import torch
from spies import counting_shortcuts, swapping_everything
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import fitkit

EPOCHS, ROWS, WIDTH = 6, 46, 6


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x) if self.training else x


class Residual(nn.Linear):
    def forward(self, x):
        return x + torch.tanh(super().forward(x))


class Gate(nn.Linear):
    def forward(self, x):
        first, second = torch.cat([super().forward(x), x], dim=1).chunk(2, dim=1)
        return first * torch.sigmoid(second)


class Centre(nn.Module):
    def forward(self, x):
        return x - 0.5 * x.mean(0) if self.training else x


class PicksByValue(nn.Module):
    def forward(self, x):
        return x + x[torch.arange(len(x)), [n for n in x.argmax(1)]][:, None] / 4  # noqa: C416


class Branches(nn.Module):
    def forward(self, x):
        return x * 0.5 if self.training and x[0, 0] > 0.5 else x


class DrawsInPython(nn.Module):
    def forward(self, x):
        return x * 0.5 if self.training and random.random() < 0.1 else x


class CountsWhenShifted(nn.Module):
    """Its side effect lies on a line that only some calls reach."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        if self.training and x[0, 1] > 0.7:
            self.count += 1
        return x * (1 + self.count % 2 / 4)


class Pictures(nn.Module):
    def __init__(self, is_permuted):
        super().__init__()
        self.conv, self.out, self.is_permuted = nn.Conv2d(1, 3, 3, padding=1), nn.Linear(12, WIDTH), is_permuted

    def forward(self, x):
        if self.is_permuted:
            hidden = F.avg_pool2d(self.conv(x.view(-1, 4, 4, 1).permute(0, 3, 1, 2)), 2)
            return self.out(hidden.permute(0, 2, 3, 1).view(len(x), -1))
        return self.out(F.max_pool2d(F.relu(self.conv(x.view(-1, 1, 4, 4))), 2).view(len(x), -1))


class Shifted(nn.Linear):
    def forward(self, x):
        x += self.weight[0]
        return super().forward(x)


class Net(nn.Module):
    def __init__(self, stem, blocks):
        super().__init__()
        self.stem, self.blocks, self.act, self.noise = stem, nn.ModuleList(blocks), nn.LeakyReLU(0.1), Noise()
        self.head, self.sometimes = nn.Linear(WIDTH, 3), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("offset", torch.zeros(WIDTH))
        self.scale, self.is_deep = 1.0, False
        self.config = SimpleNamespace(gains=[1.0, 1.0], options={"shift": 0.0})

    def forward(self, x):
        hidden = self.stem(x)
        for block in self.blocks:
            hidden = block(hidden)
        if self.is_deep:
            hidden = self.sometimes(hidden)
        hidden = hidden * self.config.gains[-1] + self.config.options.get("shift", 0.2)
        return self.head(self.noise(self.act(hidden + self.offset))) * self.scale


STEMS = [
    *[lambda: nn.Linear(16, WIDTH)] * 2,
    lambda: Shifted(16, WIDTH),
    lambda: Pictures(False),
    lambda: Pictures(True),
]
PURE_BLOCKS = [
    *(lambda: nn.Linear(WIDTH, WIDTH), lambda: Residual(WIDTH, WIDTH), lambda: Gate(WIDTH, WIDTH), Centre),
    *(lambda: nn.BatchNorm1d(WIDTH, eps=0.1), lambda: nn.LayerNorm(WIDTH, eps=0.1), nn.GELU, nn.SiLU, nn.PReLU),
]
OTHER_BLOCKS = [PicksByValue, Branches, DrawsInPython, CountsWhenShifted]


class Reassigning(optim.SGD):
    """Gives each parameter new memory, and lets an edit happen inside the optimizer."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data = parameter.data - self.param_groups[0]["lr"] * parameter.grad
        self.world.reach("optimizer")


OPTIMIZERS = [
    lambda p: optim.SGD(p, 0.03),
    lambda p: optim.SGD(p, 0.02, momentum=0.7, nesterov=True, weight_decay=0.01),
    lambda p: optim.Adam(p, 0.01, eps=1e-2, weight_decay=0.01),
    lambda p: optim.Adam(p, 0.01, eps=1e-2, amsgrad=True),
    lambda p: optim.AdamW([{"params": p[:2], "lr": 0.02}, {"params": p[2:]}], 0.01, eps=1e-2),
    lambda p: optim.RMSprop(p, 0.003, eps=1e-2),
    lambda p: Reassigning(p, 0.03),
]


class Rows(Dataset):
    """A data set of the user's own, which lets an edit happen whenever a row is read."""

    def __init__(self, world):
        self.world = world

    def __len__(self):
        return len(self.world.subset)

    def __getitem__(self, row):
        if row % 8 == 0:
            self.world.reach("dataset")
        return self.world.subset[row]


def assign_data(world):
    world.net.head.weight.data = world.net.head.weight.data * 0.7


def use_a_kept_gradient(world):
    """Keeps a gradient now, and uses it at the next edit, as gradient statistics do."""
    if world.kept is not None:
        world.net.head.weight.data.add_(world.kept, alpha=-0.5)
    world.kept = world.net.head.weight.grad


def attack(world):
    x, y = world.tensors.tensors
    F.cross_entropy(world.net(x[:4].clone()), y[:4]).backward()
    world.net.zero_grad()


def step_the_outside_parameter(world):
    if world.outside.grad is not None:
        world.outside.data -= 0.05 * world.outside.grad
        world.outside.grad = None


def write_through_numpy(world):
    world.tensors.tensors[0].numpy()[::2] *= -1


EDITS = {
    "attribute": lambda w: setattr(w.net, "scale", w.rng.uniform(0.5, 1.5)),
    "flag": lambda w: setattr(w.net, "is_deep", not w.net.is_deep),
    "config's list": lambda w: w.net.config.gains.append(w.rng.uniform(0.5, 1.5)),
    "config's dict": lambda w: (
        w.net.config.options.pop("shift", None) is None and w.net.config.options.update(shift=0.1)
    ),
    "loss's number": lambda w: w.set_share(w.rng.uniform(0.3, 1)),
    "layer": lambda w: setattr(w.net, "act", w.rng.choice([nn.Tanh, nn.ELU, nn.LeakyReLU])()),
    "layer's option": lambda w: setattr(w.net.act, "negative_slope", w.rng.random()),
    "mode": lambda w: w.net.noise.eval(),
    "buffer": lambda w: setattr(w.net, "offset", w.net.offset + 0.3),
    "buffer in place": lambda w: w.net.offset.add_(0.3),
    "assign data": assign_data,
    "freeze": lambda w: w.net.stem.requires_grad_(w.rng.random() < 0.4),
    "forward hook": lambda w: w.net.head.register_forward_hook(lambda layer, x, output: output * 0.8),
    "gradient hook": lambda w: w.net.head.bias.register_hook(lambda gradient: gradient * 3),
    "lr": lambda w: w.optimizer.param_groups[0].update(lr=w.rng.uniform(0.001, 0.02)),
    "clear state": lambda w: w.optimizer.state.clear(),
    "kept gradient": use_a_kept_gradient,
    "attack": attack,
    "outside parameter": step_the_outside_parameter,
    "data in place": write_through_numpy,
    "labels in place": lambda w: w.tensors.tensors[1].add_(1).remainder_(3),
    "indices": lambda w: setattr(w.subset, "indices", w.rng.sample(range(ROWS), len(w.subset))),
    "tensors": lambda w: setattr(w.tensors, "tensors", (w.tensors.tensors[0].flip(1), w.tensors.tensors[1])),
}
NEEDS_A_LOADER = {"indices", "tensors"}
TOUCHES_GRADIENTS = {"kept gradient", "attack"}
STEP_HOOKS = ["on_train_batch_begin", "on_train_batch_end", "on_optimizer_step"]
EPOCH_HOOKS = ["on_epoch_begin", "on_validation_begin", "on_validation_end", "on_epoch_end"]


def make_loss(kind, outside):
    """The loss as fitkit gets it, as the hand-written loop calls it, and a setter for the number that it reads."""
    share = 1.0

    def set_share(value):
        nonlocal share
        share = value

    def mixed(output, target):
        return share * F.cross_entropy(output, target) + (1 - share) * output.square().mean()

    def tempered(output, target):
        return F.cross_entropy(output * outside, target) * share

    own = {"mixed": mixed, "tempered": tempered, "module": nn.MultiMarginLoss(p=2)}.get(kind)
    return own or kind, own or F.cross_entropy, set_share


class World:
    """Everything in one scenario. Two made from one seed are alike and share nothing."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        blocks = [rng.choice(PURE_BLOCKS)() for _ in range(rng.randint(0, 3))]
        blocks += [rng.choice(OTHER_BLOCKS)()] if rng.random() < 0.3 else []
        self.dtype = rng.choice([torch.float32, torch.float64])
        self.net = Net(rng.choice(STEMS)(), blocks).to(self.dtype)
        self.optimizer = rng.choice(OPTIMIZERS)(list(self.net.parameters()))
        self.optimizer.world, self.outside, self.kept = self, nn.Parameter(torch.ones((), dtype=self.dtype)), None
        loss = rng.choice(["cross_entropy", "cross_entropy", "mixed", "mixed", "module", "tempered"])
        self.loss, self.plain_loss, self.set_share = make_loss(loss, self.outside)
        self.accumulate, self.clip = rng.choice([1, 1, 1, 2, 3]), rng.choice([None, None, 0.5])

        X, self.val_x = torch.randn(ROWS, 16, dtype=self.dtype), torch.randn(20, 16, dtype=self.dtype)
        self.tensors, self.val_y = TensorDataset(X, X[:, :3].argmax(1)), self.val_x[:, :3].argmax(1)
        self.form = rng.choice(["arrays", "arrays", "loader", "loader", "own dataset"])
        self.subset = Subset(self.tensors, list(range(ROWS)) if self.form == "arrays" else rng.sample(range(ROWS), 38))
        self.batch_size, self.shuffle = rng.choice([4, 8]), rng.random() < 0.5
        dataset = Rows(self) if self.form == "own dataset" else self.subset
        self.loader = DataLoader(dataset, self.batch_size, self.shuffle)

        places = [*STEP_HOOKS, *EPOCH_HOOKS, "augment", "augment"]
        places += ["dataset"] * 3 * (self.form == "own dataset") + ["optimizer"] * 3 * (
            type(self.optimizer) is Reassigning
        )
        self.plan, self.visits, self.fired = {}, Counter(), Counter()
        for place in rng.sample(places, rng.randint(1, 2)):
            edits = set(EDITS) - (NEEDS_A_LOADER if self.form == "arrays" else set())
            if self.accumulate > 1 or place == "optimizer":  # by hand, these would spoil the update under way
                edits -= TOUCHES_GRADIENTS
            visits = range(2, EPOCHS + 1) if place in EPOCH_HOOKS else range(5, 11 if self.accumulate > 1 else 28)
            for edit in rng.sample(sorted(edits), rng.randint(1, 3)):
                for visit in rng.sample(visits, 3):
                    self.plan.setdefault(place, {}).setdefault(visit, []).append(edit)
        self.l1 = rng.choice([0, 0, 0.01]) if self.dtype is torch.float64 else 0  # a weight near 0 may round either way
        self.description = (
            f"{self.net}\n{self.optimizer}\n{loss}, {self.form}, accumulate={self.accumulate}\n{self.plan}"
        )

    def reach(self, place):
        self.visits[place] += 1
        for edit in self.plan.get(place, {}).get(self.visits[place], ()):
            EDITS[edit](self)
            self.fired[edit] += 1

    def with_fitkit(self):
        def augment(batch):
            self.reach("augment")
            return batch

        options = {"accumulate": self.accumulate, "clip_grad_norm": self.clip, "l1": self.l1}
        model = fitkit.Model(self.net, "cpu")
        model.compile(self.optimizer, self.loss, augment=augment if "augment" in self.plan else None, **options)
        hooks = {hook: lambda *_, hook=hook: self.reach(hook) for hook in self.plan if hook.startswith("on_")}
        train = self.tensors.tensors if self.form == "arrays" else self.loader
        options = {"batch_size": self.batch_size, "shuffle": self.shuffle, "verbose": 0}
        history = model.fit(train, (self.val_x, self.val_y), EPOCHS, fitkit.LambdaCallback(**hooks), **options)
        return history["loss"], history["val_loss"]

    def by_hand(self):
        losses, val_losses = [], []
        for _ in range(EPOCHS):
            self.net.train()
            self.reach("on_epoch_begin")
            losses.append(self._train_one_epoch())
            self.reach("on_validation_begin")
            val_losses.append(self._validate())
            self.reach("on_validation_end"), self.reach("on_epoch_end")
        return losses, val_losses

    def _train_one_epoch(self):
        is_arrays, total, rows = self.form == "arrays", 0.0, 0
        # Arrays in their own order are sliced, which unlike a DataLoader draws no seed.
        slices = (
            tuple(t[at : at + self.batch_size].clone() for t in self.tensors.tensors)
            for at in range(0, ROWS, self.batch_size)
        )
        batches = slices if is_arrays and not self.shuffle else iter(self.loader)
        while window := list(islice(batches, self.accumulate)):
            for place, (x, y) in enumerate(window, start=1):
                self.reach("augment"), self.reach("on_train_batch_begin")
                if place == 1:
                    self.optimizer.zero_grad()
                loss = self.plain_loss(self.net(x), y)
                (loss * (len(y) / sum(len(target) for _, target in window))).backward()
                if place == len(window):
                    if self.l1:
                        (self.l1 * sum(p.abs().sum() for p in self.net.parameters() if p.ndim > 1)).backward()
                    if self.clip:
                        nn.utils.clip_grad_norm_(self.net.parameters(), self.clip)
                    self.optimizer.step()
                total, rows = total + loss.item() * len(y), rows + len(y)
                self.reach("on_train_batch_end")
            self.reach("on_optimizer_step")
        return total / rows

    @torch.no_grad()
    def _validate(self):
        modes = {layer: layer.training for layer in self.net.modules()}
        self.net.eval()
        pairs = zip(self.val_x.split(self.batch_size), self.val_y.split(self.batch_size), strict=True)
        total = sum(self.plain_loss(self.net(x.clone()), y).item() * len(y) for x, y in pairs)
        for layer, training in modes.items():
            layer.training = training
        return total / len(self.val_y)


def check(seed):
    """Raises unless fitkit agrees with the loop. Returns the edits that fired, and the shortcuts' counts."""
    theirs = World(seed)
    expected = theirs.by_hand(), theirs.net.state_dict(), theirs.outside, torch.rand(1)
    ours = World(seed)
    with counting_shortcuts() as shortcuts, swapping_everything() if seed % 2 else nullcontext():
        found = ours.with_fitkit(), ours.net.state_dict(), ours.outside, torch.rand(1)
    tolerance = 1e-8 if ours.dtype is torch.float64 else 1e-3
    where = f"Seed {seed}:\n{ours.description}\n"
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=lambda text: where + text)
    assert ours.fired == theirs.fired and ours.fired and not shortcuts["failed checks"], where
    return ours.fired, shortcuts


if __name__ == "__main__":
    warnings.simplefilter("error")
    torch.set_num_threads(1)
    seeds, failed, replayed = range(*map(int, sys.argv[1:])), [], 0
    for seed in seeds:
        try:
            replayed += bool(check(seed)[1]["replayed steps"])
        except Exception as error:
            failed.append(seed)
            print(f"Seed {seed} failed with {type(error).__name__}: {error}", flush=True)
    print(f"{len(seeds)} seeds, {replayed} of them with replayed steps. Failed: {failed or 'none'}.")
    sys.exit(bool(failed))
