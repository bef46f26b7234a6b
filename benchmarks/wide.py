"""Other networks, forms of data and features, each against the tuned hand-written loop for the same job."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pandas
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import fitkit
from benchmarks import networks
from benchmarks.loops import tuned_fit
from benchmarks.measure import Case, Job, case_parser, run_cases

options = case_parser("wide", __doc__).parse_args()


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

    return (
        f"fit: {name}",
        lambda: tuned_fit(build(), theirs or data, val, size, epochs),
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
    yield fits("transformer with a causal mask", networks.Causal, tokens, 32, 2)
    yield fits("CNN with BatchNorm", networks.convolutional, table(3000, 3, 32, 32), 64, 1)
    yield fits("wide layers", networks.wide, table(4000, 30), 256, 2)
    yield fits("784-1024-1024-10", networks.large_mlp, table(25_600, 784), 256, 2)
    dataset, batches = Jittered(*small), sliced(small, 32)
    yield fits("Dataset with transforms", networks.tabular, small, 32, 3, dataset, DataLoader(dataset, 32, True))
    yield fits("list of batches", networks.tabular, small, 32, 4, batches, batches)
    frame = pandas.DataFrame(small[0].double().numpy()), pandas.Series(small[1].numpy())
    yield fits("pandas, float64", networks.tabular, small, 32, 4, frame)


def inference() -> Iterator[Case]:
    """The reference is the bare module on slices of 1,024 rows. fitkit is given no batch size."""
    for name, net, data, calls in [
        ("1 row", networks.tabular(), table(1, 30), 2000),
        ("100 rows", networks.tabular(), table(100, 30), 2000),
        ("1,000 rows", networks.tabular(), table(1000, 30), 1000),
        ("10,000 rows", networks.tabular(), table(10_000, 30), 100),
        ("a million rows", networks.tabular(), table(1_000_000, 30), 1),
        ("mlp, 1 row", networks.mlp(), table(1, 784), 2000),
        ("mlp, 1,000 rows", networks.mlp(), table(1000, 784), 200),
        ("CNN, 1 row", networks.convolutional(), table(1, 3, 32, 32), 1000),
        ("CNN, 3,000 rows", networks.convolutional(), table(3000, 3, 32, 32), 1),
        ("transformer, 1 row", networks.Transformer(), table(1, 24, ids=1000), 1000),
        ("transformer, 5,000 rows", networks.Transformer(), table(5000, 24, ids=1000), 1),
    ]:
        model, batches = compiled(net.eval()), sliced(data, 1024)
        pairs = {
            "predict": (partial(bare_predict, net, batches), partial(model.predict, data[0])),
            "evaluate": (partial(bare_evaluate, net, batches), partial(model.evaluate, data)),
        }
        for method, jobs in pairs.items():
            yield f"{method}: {name}", *(partial(again_and_again, job, calls) for job in jobs)
    net, loader = networks.tabular().eval(), DataLoader(Jittered(*table(10_000, 30)), 64)
    yield "evaluate: DataLoader", partial(bare_evaluate, net, loader), partial(compiled(net).evaluate, loader)


@torch.no_grad()
def bare_predict(net: nn.Module, batches: list[Any]) -> torch.Tensor:
    return net(batches[0][0]) if len(batches) == 1 else torch.cat([net(x) for x, _ in batches])


@torch.no_grad()
def bare_evaluate(net: nn.Module, batches: Any) -> tuple[float, float]:
    total = correct = 0.0
    for x, y in batches:
        output = net(x)
        total += functional.cross_entropy(output, y, reduction="sum").item()
        correct += (output.argmax(1) == y).sum().item()
    return total, correct


def again_and_again(job: Job, calls: int) -> None:
    for _ in range(calls):
        job()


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
    from benchmarks.contenders import by_hand_tuned
    from benchmarks.workloads import wine

    work = wine({})
    vary = {"dropout": [0.3, 0.5], "weight_decay": [0.1]}
    ours = partial(fitkit.compare, lambda: compiled(work.network(), **work.options), work.train, work.val, vary)
    yield (
        "compare: 5 seeds of 4 wine variants",
        lambda: [by_hand_tuned(work)() for _ in range(20)],
        partial(ours, epochs=200, batch_size=16),
    )


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


torch.manual_seed(0)
compiled(networks.tabular(), metrics=["auroc"]).fit(table(8, 30), verbose=0)  # imports are outside the clock
run_cases(chain(networks_and_data(), inference(), features(), comparison()), options)
