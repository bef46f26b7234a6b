"""Random networks, settings, data and edits between epochs: each fit in a stack against the same fit alone.

The suite runs a few dozen seeds. `python tests/fuzz_stacks.py 0 1000` runs those from 0 up to 1000.
"""

import random
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
from fuzz import EDITS, EPOCH_HOOKS, NEEDS_A_LOADER, OPTIMIZERS, OTHER_BLOCKS, PURE_BLOCKS, WIDTH, Net, make_loss
from torch import nn, optim
from torch.utils.data import TensorDataset

import fitkit
from fitkit.accel.stacking import groups
from fitkit.config.fit_config import FitConfig

MEMBERS, EPOCHS = 6, 9
BLOCKS = [*PURE_BLOCKS, nn.Dropout, nn.Dropout, nn.Dropout]
SETTINGS = {
    "lr": [0.003, 0.02],
    "weight_decay": [0, 0.01, 0.1],
    "l1": [0.001, 0.01],
    "max_weight_norm": [0, 0.5],
    "dropout": [0.1, 0.3, 0.5],
    "label_smoothing": [0.1, 0.2],
    "momentum": [0.5, 0.8],
}


class World:
    """One member. Those of one seed share their architecture, and differ in weights, data, settings and edits."""

    def __init__(self, seed, member):
        shared, self.rng = random.Random(seed), random.Random(f"{seed} {member}")
        torch.manual_seed(seed * MEMBERS + member)
        blocks = [shared.choice(BLOCKS)() for _ in range(shared.randint(0, 3))] + [nn.Dropout(0.2)]
        blocks += [shared.choice(OTHER_BLOCKS[:2])()] if shared.random() < 0.1 else []
        self.net = Net(nn.Linear(16, WIDTH), blocks).double()
        self.net.noise, self.net.scale = nn.Identity(), self.rng.choice([1.0, 1.0, 0.5])
        make = shared.choice([*OPTIMIZERS[:-1], lambda p: optim.Adagrad(p, 0.03, eps=1e-2)])
        self.optimizer, self.outside, self.kept = make(list(self.net.parameters())), torch.ones(()).double(), None
        kind = shared.choice(["cross_entropy"] * 3 + ["mixed", "tempered"])
        loss, _, self.set_share = make_loss(kind, self.outside)
        names = [n for n in SETTINGS if (n != "label_smoothing" or loss == kind)]
        names = [n for n in names if n != "momentum" or type(self.optimizer) is not optim.Adagrad]
        settings = {name: self.rng.choice(SETTINGS[name]) for name in shared.sample(names, shared.randint(0, 3))}
        options = {"metrics": shared.choice([[], ["accuracy"], ["f1", "auroc"]])}
        options |= {"clip_grad_norm": shared.choice([None, None, 0.3]), "outputs": "logits"}
        self.model = fitkit.Model(self.net, "cpu").compile(self.optimizer, loss, **options, **settings)

        rows = self.rng.choice([29, 30, 32])
        X = torch.randn(rows + self.rng.choice([11, 12]), 16).double()
        y = X[:, :3].argmax(1)
        self.tensors, self.val = TensorDataset(X[:rows].clone(), y[:rows].clone()), (X[rows:], y[rows:])
        weight = torch.rand(rows) if loss == kind and shared.random() < 0.2 else None
        self.train = fitkit.Batch(*self.tensors.tensors, weight)
        self.options = {"epochs": EPOCHS, "batch_size": 8, "seed": member, "val_every": shared.choice([1, 1, 2])}
        self.options |= {"shuffle": shared.random() < 0.8, "eval_train": shared.random() < 0.2}
        self.options["class_weight"] = "balanced" if loss == kind and shared.random() < 0.2 else None

        self.fired, self.callbacks = Counter(), []
        if shared.random() < 0.4:
            self.callbacks.append(fitkit.EarlyStopping(patience=self.rng.randint(1, 4)))
        if shared.random() < 0.3:
            name = shared.choice(names)
            self.callbacks.append(fitkit.Schedule(**{name: {self.rng.randint(3, 6): self.rng.choice(SETTINGS[name])}}))
        if shared.random() < 0.7 and self.rng.random() < 0.6:
            edit = shared.choice(sorted(set(EDITS) - NEEDS_A_LOADER))
            if edit == "clear state" and type(self.optimizer) is optim.Adagrad:  # older ones make it only once
                edit = "lr"
            hook, visits = shared.choice(EPOCH_HOOKS), iter(range(1, EPOCHS + 1))

            def reach(*_):
                self.net.offset.add_(torch.randn(WIDTH) * random.random() / 100)  # from its own generators
                if next(visits) in (3, 4):
                    EDITS[edit](self)
                    self.fired[edit] += 1

            self.callbacks.append(fitkit.LambdaCallback(**{hook: reach}))

    def opening(self):
        return self.model.open_fit(self.train, self.val, FitConfig(**self.options), callbacks=self.callbacks)

    def outcome(self):
        history = {name: [value or 0 for value in values] for name, values in self.model.history.history.items()}
        gradients = [parameter.grad for parameter in self.net.parameters()]
        return history, self.net.state_dict(), self.optimizer.state_dict()["state"], gradients


def check(seed):
    """Raises unless the two agree. Returns how many members were stacked, and the edits that fired in those."""
    alone, together = ([World(seed, member) for member in range(MEMBERS)] for _ in range(2))
    for world in alone:
        world.model.fit(world.train, world.val, callbacks=world.callbacks, verbose=0, **world.options)
    with mock.patch.multiple(groups, FEWEST_MEMBERS=2, FEWEST_STEPS=0):
        groups.fit_together((world.opening() for world in together), None, lambda done: None)
    stacked, fired = 0, Counter()
    for member, (theirs, ours) in enumerate(zip(alone, together, strict=True)):
        shortcut = ours.model.explain().shortcuts[0]
        where = f"Seed {seed}, member {member}: {shortcut}, {ours.fired}\n"
        torch.testing.assert_close(ours.outcome(), theirs.outcome(), rtol=1e-7, atol=1e-7, msg=where.__add__)
        assert "differed" not in shortcut.note, where
        stacked, fired = stacked + shortcut.ran, fired + (ours.fired if shortcut.ran else Counter())
    return stacked, fired


if __name__ == "__main__":
    warnings.simplefilter("error")
    torch.set_num_threads(1)
    seeds, failed, stacked = range(*map(int, sys.argv[1:])), [], 0
    for seed in seeds:
        try:
            stacked += check(seed)[0]
        except Exception as error:
            failed.append(seed)
            print(f"Seed {seed} failed with {type(error).__name__}: {error}", flush=True)
    print(f"{len(seeds) * MEMBERS} fits, {stacked} of them stacked. Failed: {failed or 'none'}.")
    sys.exit(bool(failed))
