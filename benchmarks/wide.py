"""Other networks, forms of data and features, each against the hand-written loop for the same job."""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import pandas
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fitkit
from benchmarks import networks
from benchmarks.loops import plain_fit, plain_pass
from benchmarks.measure import timed

parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
parser.add_argument("only", nargs="*", help="run the cases whose names contain one of these")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
Job = Callable[[], Any]
Case = tuple[str, Job, Job]  # a name, the reference, and fitkit


class Jittered(Dataset[Any]):
    def __init__(self, X: torch.Tensor, y: torch.Tensor) -> None:
        self.X, self.y = X, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> Any:
        return self.X[row] + 0.1 * torch.randn_like(self.X[row]), self.y[row]


def table(rows: int, *shape: int, ids: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(ids, (rows, *shape)) if ids else torch.randn(rows, *shape), torch.randint(4, (rows,))


def compiled(net: nn.Module, **extra: Any) -> fitkit.Model:
    return fitkit.Model(net, "cpu").compile(**{"loss": "cross_entropy", "metrics": ["accuracy"], **extra})


def fits(name: str, build: Any, data: Any, size: int, epochs: int, ours: Any = None, theirs: Any = None) -> Case:
    val = data[0][: len(data[1]) // 5], data[1][: len(data[1]) // 5]

    def by_hand() -> None:
        net = build()
        # Nobody puts a full batch through a DataLoader.
        train = theirs or ([data] if size >= len(data[1]) else DataLoader(TensorDataset(*data), size, shuffle=True))
        plain_fit(net, torch.optim.Adam(net.parameters()), train, sliced(val, size), epochs)

    return (
        f"fit: {name}",
        by_hand,
        lambda: compiled(build()).fit(ours or data, val, epochs, batch_size=size, verbose=0),
    )


def sliced(data: Any, size: int) -> list[Any]:
    return list(zip(*(part.split(size) for part in data), strict=True))


def networks_and_data() -> Iterator[Case]:
    small, tokens = table(8000, 30), table(2000, 24, ids=1000)
    yield fits("tabular with BatchNorm", networks.tabular, small, 32, 4)
    yield fits("residual, LayerNorm, GELU", networks.Residual, small, 32, 3)
    yield fits("forward with side effects", networks.Counting, small, 32, 4)
    yield fits("a million rows at batch 4,096", networks.tabular, table(1_000_000, 30), 4096, 1)
    yield fits("full batch, 200 rows", networks.tabular, table(200, 30), 200, 500)
    yield fits("full batch, 50,000 rows", networks.tabular, table(50_000, 30), 50_000, 20)
    yield fits("embeddings", networks.Bag, table(20_000, 10, ids=5000), 64, 2)
    yield fits("LSTM", networks.Recurrent, tokens, 32, 3)
    yield fits("transformer", networks.Transformer, tokens, 32, 2)
    yield fits("CNN with BatchNorm", networks.convolutional, table(3000, 3, 32, 32), 64, 1)
    yield fits("wide layers", networks.wide, table(4000, 30), 256, 2)
    dataset, batches = Jittered(*small), sliced(small, 32)
    yield fits("Dataset with transforms", networks.tabular, small, 32, 3, dataset, DataLoader(dataset, 32, True))
    yield fits("list of batches", networks.tabular, small, 32, 4, batches, batches)
    frame = pandas.DataFrame(small[0].double().numpy()), pandas.Series(small[1].numpy())
    yield fits("pandas, float64", networks.tabular, small, 32, 4, frame)


def inference() -> Iterator[Case]:
    """The reference takes slices of 1,024 rows, where fitkit is given no batch size."""
    for name, net, data in [
        ("100 rows", networks.tabular(), table(100, 30)),
        ("10,000 rows", networks.tabular(), table(10_000, 30)),
        ("a million rows", networks.tabular(), table(1_000_000, 30)),
        ("CNN", networks.convolutional(), table(3000, 3, 32, 32)),
        ("transformer", networks.Transformer(), table(5000, 24, ids=1000)),
    ]:
        model = compiled(net.eval())
        by_hand = torch.no_grad()(lambda net=net, X=data[0]: torch.cat([net(x) for x in X.split(1024)]))
        yield f"predict: {name}", by_hand, partial(model.predict, data[0])
        yield (f"evaluate: {name}", partial(plain_pass, net, sliced(data, 1024), "cpu"), partial(model.evaluate, data))
    net, loader = networks.tabular(), DataLoader(Jittered(*table(10_000, 30)), 64)
    yield ("evaluate: DataLoader", partial(plain_pass, net, loader, "cpu"), partial(compiled(net).evaluate, loader))


def features() -> Iterator[Case]:
    """The reference is the same fit of the mlp's network without the feature."""
    train, val = table(50_000, 784), table(10_000, 784)

    def mlp(compile_options: Any = None, callbacks: Any = lambda folder: (), **fit_options: Any) -> None:
        model = compiled(networks.mlp(), **(compile_options or {}))
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(Terminal()):
            model.fit(train, val, 2, callbacks(Path(folder)), batch_size=64, **{"verbose": 0, **fit_options})

    def core(folder: Path) -> Any:
        return fitkit.EarlyStopping(), fitkit.WeightNormLogger(), fitkit.Schedule(weight_decay={2: 1e-4})

    def files(folder: Path) -> Any:
        return fitkit.Checkpoint(folder / "a"), fitkit.SaveBest(folder / "b"), fitkit.CSVLogger(folder / "c")

    yield "feature: three core callbacks and the display", mlp, partial(mlp, None, core, verbose=1)
    yield "feature: Checkpoint, SaveBest and CSVLogger", mlp, partial(mlp, None, files)
    yield "feature: TensorBoard", mlp, partial(mlp, None, lambda folder: fitkit.TensorBoard(folder))
    yield "feature: WeightAveraging", mlp, partial(mlp, None, lambda _: fitkit.WeightAveraging())
    hook = fitkit.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    yield "feature: a batch hook", mlp, partial(mlp, None, lambda _: hook)
    yield "feature: eval_train", mlp, partial(mlp, eval_train=True)
    yield "feature: class_weight", mlp, partial(mlp, class_weight="balanced")
    for name, value in [
        ("metrics", ["accuracy", "f1", "precision", "recall"]),
        ("metrics", ["auroc"]),
        ("l1", 1e-5),
        ("max_weight_norm", 2.0),
        ("label_smoothing", 0.1),
        ("no_decay", ["bias"]),
        ("augment", lambda batch: batch._replace(x=-batch.x)),
        ("scheduler", "one_cycle"),
        ("clip_grad_norm", 1.0),
        ("accumulate", 4),
    ]:
        label = ", ".join(value) if name == "metrics" else name
        yield f"feature: {label}", mlp, partial(mlp, {name: value})


def comparison() -> Iterator[Case]:
    from benchmarks.contenders import by_hand
    from benchmarks.workloads import wine

    work = wine({})
    vary = {"dropout": [0.3, 0.5], "weight_decay": [0.1]}
    ours = partial(fitkit.compare, lambda: compiled(work.network(), **work.options), work.train, work.val, vary)
    yield (
        "compare: 5 seeds of 4 wine variants",
        lambda: [by_hand(work)() for _ in range(20)],
        partial(ours, epochs=200, batch_size=16),
    )


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


torch.manual_seed(0)
compiled(networks.tabular(), metrics=["auroc"]).fit(table(8, 30), verbose=0)  # imports are outside the clock
print("| case | reference, s | fitkit, s | speed-up |\n| --- | ---: | ---: | ---: |")
for cases in (networks_and_data, inference, features, comparison):
    for name, reference, ours in cases():
        if not options.only or any(part in name for part in options.only):
            pairs = [(timed(reference)[0], timed(ours)[0]) for _ in range(options.rounds)]
            theirs, mine = map(median, zip(*pairs, strict=True))
            print(f"| {name} | {theirs:.3g} | {mine:.3g} | {median(a / b for a, b in pairs):.2f} |", flush=True)
