"""A sweep of 100 fits: 20 settings of lr and weight decay, each on 5 folds, with validation in every epoch."""

import argparse
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from sklearn import datasets, model_selection, neural_network, preprocessing
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fitkit
from benchmarks.loops import plain_fit, slices, tuned_pass
from benchmarks.measure import timed

RATES, DECAYS = [1e-3, 3e-4, 3e-3, 1e-2], [1e-2, 0.0, 1e-4, 1e-3, 3e-2]
SETTINGS = [{"lr": lr, "weight_decay": decay} for lr, decay in itertools.product(RATES, DECAYS)]
FOLDS = model_selection.StratifiedKFold(5, shuffle=True, random_state=0)


@dataclass
class Sweep:
    X: torch.Tensor
    y: torch.Tensor
    widths: list[int]
    dropouts: list[float]
    batch_size: int
    epochs: int

    def network(self) -> nn.Module:
        layers: list[nn.Module] = []
        for place, pair in enumerate(itertools.pairwise(self.widths[:-1])):
            layers += [nn.Linear(*pair), nn.ReLU(), *map(nn.Dropout, self.dropouts[place : place + 1])]
        return nn.Sequential(*layers, nn.Linear(*self.widths[-2:]))


def sweep_of(load: Callable[..., Any], *options: Any) -> Sweep:
    X, y = load(return_X_y=True)
    return Sweep(torch.tensor(preprocessing.scale(X)).float(), torch.tensor(y), *options)


def with_fitkit(sweep: Sweep, **options: Any) -> float:
    """`compare` also fits the baseline five more times, for its row on early stopping."""

    def build() -> fitkit.Model:
        model = fitkit.Model(sweep.network(), "cpu")
        return model.compile("adam", "cross_entropy", metrics=["accuracy"], **SETTINGS[0])

    vary = {str(each): each for each in SETTINGS[1:]}
    options |= {"epochs": sweep.epochs, "batch_size": sweep.batch_size, "verbose": 0}
    histories = fitkit.compare(build, (sweep.X, sweep.y), 0.2, vary, **options).histories
    return mean(each["val_accuracy"][-1] for name in ("baseline", *vary) for each in histories[name])


def by_hand(sweep: Sweep, is_tuned: bool) -> float:
    accuracies, size = [], sweep.batch_size
    for settings, rows in itertools.product(SETTINGS, FOLDS.split(sweep.X, sweep.y)):
        net, (train, val) = sweep.network(), ((sweep.X[part], sweep.y[part]) for part in rows)
        optimizer = torch.optim.Adam(net.parameters(), fused=is_tuned or None, **settings)
        if is_tuned:
            for _ in range(sweep.epochs):
                tuned_pass(net, slices(*train, size, True), optimizer)
                _, accuracy = tuned_pass(net, slices(*val, size, False))
        else:
            loaders = DataLoader(TensorDataset(*train), size, shuffle=True), DataLoader(TensorDataset(*val), size)
            accuracy = plain_fit(net, optimizer, *loaders, sweep.epochs)
        accuracies.append(accuracy)
    return mean(accuracies)


def searched(sweep: Sweep, estimator: Any, grid: dict[str, list[float]]) -> float:
    """On both cores. It validates only once, at the end of each fit."""
    search = model_selection.GridSearchCV(estimator, grid, cv=FOLDS, n_jobs=-1, refit=False)
    return float(search.fit(sweep.X.numpy(), sweep.y.numpy()).cv_results_["mean_test_score"].mean())


def with_skorch(sweep: Sweep) -> float:
    import skorch

    options = {"criterion": nn.CrossEntropyLoss, "optimizer": torch.optim.Adam, "iterator_train__shuffle": True}
    options |= {"max_epochs": sweep.epochs, "batch_size": sweep.batch_size, "train_split": None, "verbose": 0}
    net = skorch.NeuralNetClassifier(sweep.network(), **options)
    return searched(sweep, net, {"lr": RATES, "optimizer__weight_decay": DECAYS})


def with_sklearn(sweep: Sweep) -> float:
    """It has no dropout, and divides its penalty by the batch size."""
    options = {"batch_size": sweep.batch_size, "max_iter": sweep.epochs, "n_iter_no_change": sweep.epochs}
    net = neural_network.MLPClassifier(sweep.widths[1:-1], **options)
    return searched(sweep, net, {"learning_rate_init": RATES, "alpha": [each * sweep.batch_size for each in DECAYS]})


def with_jax(sweep: Sweep) -> float:
    """One compiled program for all fits, as the limit. Its folds have one size, and it drops each short batch."""
    import jax
    from jax import numpy as jnp

    X, y, size = jnp.array(sweep.X.numpy()), jnp.array(sweep.y.numpy()), sweep.batch_size

    def logits(layers: Any, x: Any, key: Any = None) -> Any:
        for place, (weight, bias) in enumerate(layers[:-1]):
            x = jax.nn.relu(x @ weight + bias)
            for rate in sweep.dropouts[place : place + 1] if key is not None else ():
                x *= jax.random.bernoulli(jax.random.fold_in(key, place), 1 - rate, x.shape) / (1 - rate)
        return x @ layers[-1][0] + layers[-1][1]

    def loss(layers: Any, rows: Any, key: Any) -> Any:
        return -jax.nn.log_softmax(logits(layers, X[rows], key))[jnp.arange(size), y[rows]].mean()

    def fit(key: Any, train: Any, val: Any, lr: Any, decay: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            layers, means, squares, count = state
            gradients = jax.grad(loss)(layers, rows, jax.random.fold_in(key, count))
            gradients = jax.tree.map(lambda g, p: g + decay * p, gradients, layers)
            means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
            squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)
            rate, bias = lr / (1 - 0.9**count), 1 - 0.999**count
            layers = jax.tree.map(lambda p, m, s: p - rate * m / (jnp.sqrt(s / bias) + 1e-8), layers, means, squares)
            return (layers, means, squares, count + 1), None

        def epoch(state: Any, own: Any) -> Any:
            order = jax.random.permutation(own, train)[: len(train) // size * size]
            state, _ = jax.lax.scan(step, state, order.reshape(-1, size))
            return state, (logits(state[0], X[val]).argmax(1) == y[val]).mean()

        layers = [
            (jax.random.uniform(jax.random.fold_in(key, -n % 99), (m, n), minval=-1) / m**0.5, jnp.zeros(n))
            for m, n in itertools.pairwise(sweep.widths)
        ]
        zeros = jax.tree.map(jnp.zeros_like, layers)
        return jax.lax.scan(epoch, (layers, zeros, zeros, 1), jax.random.split(key, sweep.epochs))[1][-1]

    folds = list(FOLDS.split(sweep.X, sweep.y))
    parts = ([each[: min(map(len, side))] for each in side] for side in zip(*folds, strict=True))
    train, val = (np.tile(np.stack(side), (len(SETTINGS), 1)) for side in parts)
    lr, decay = (np.repeat([each[name] for each in SETTINGS], len(folds)) for name in SETTINGS[0])
    return float(jax.jit(jax.vmap(fit))(jax.random.split(jax.random.key(0), len(lr)), train, val, lr, decay).mean())


CONTENDERS: dict[str, Callable[[Sweep], float]] = {
    "fitkit": with_fitkit,
    "fitkit-jobs": partial(with_fitkit, jobs=-1),
    "hand": partial(by_hand, is_tuned=False),
    "tuned": partial(by_hand, is_tuned=True),
    "skorch": with_skorch,
    "MLPClassifier": with_sklearn,
    "jax": with_jax,
}
SWEEPS = {
    "wine": partial(sweep_of, datasets.load_wine, [13, 10, 10, 3], [0.2, 0.1], 16, 200),
    "cancer": partial(sweep_of, datasets.load_breast_cancer, [30, 64, 32, 2], [0.2, 0.1], 32, 100),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweeps", description=__doc__)
    parser.add_argument("--sweeps", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # scikit-learn's networks warn that they have not converged
    torch.optim.SGD(nn.Linear(1, 1).parameters()).zero_grad()  # imports are outside the clock
    names = list(dict.fromkeys(["fitkit", *arguments.contenders]))
    for title in arguments.sweeps:
        work = SWEEPS[title]()
        rounds = [{name: timed(partial(CONTENDERS[name], work)) for name in names} for _ in range(arguments.rounds)]
        print(f"\n| {title} | seconds | times fitkit's | mean accuracy |\n| --- |{' ---: |' * 3}")
        for name in names:
            seconds, accuracy = map(median, zip(*(each[name] for each in rounds), strict=True))
            ratio = median(each[name][0] / each["fitkit"][0] for each in rounds)
            print(f"| {name} | {seconds:.1f} | {ratio:.1f} | {accuracy:.3f} |", flush=True)
