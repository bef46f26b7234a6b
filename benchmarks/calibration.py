"""How often `compare` is right: each interval against the change that its models show on a large fresh sample."""

import argparse
import itertools
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import torch
from torch import nn

import fitkit

FEATURES = 10
FRESH_ROWS = 20_000
CHANGES = [
    {"dropout": 0.3},
    {"weight_decay": 0.01},
    {"lr": 0.001},
    {"dropout": 0.02},
    {"weight_decay": 0.15},
    {"dropout": 0.9},
]
REAL = 0.1  # an effect of this share of the baseline's loss should be found


class Outcome(NamedTuple):
    holds: bool
    is_wrong: bool
    is_real: bool
    is_found: bool


def sample(task: str, rows: int, problem: int, draw: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A problem is a random smooth function under noise."""
    of_problem, of_rows = (
        torch.Generator().manual_seed(problem),
        torch.Generator().manual_seed(10**6 + 3 * problem + draw),
    )
    inner, outer = torch.randn(FEATURES, 4, generator=of_problem) / 2, torch.randn(4, generator=of_problem)
    X = torch.randn(rows, FEATURES, generator=of_rows)
    y = (X @ inner).tanh() @ (1.5 * outer / outer.norm()) + 0.7 * torch.randn(rows, generator=of_rows)
    return X, (y > 0).long() if task == "classification" else y


def outcomes(
    task: str, rows: int, has_stopper: bool, seed: int, epochs: int = 40, form: str = "folds"
) -> list[Outcome]:
    """One call of `compare`, with one variant. Without a stopper, its row for early stopping is judged too."""
    built: list[fitkit.Model] = []
    metric = {"classification": "auroc", "regression": "r2"}[task] if form == "metric" else None

    def make() -> fitkit.Model:
        outputs, loss = (2, "cross_entropy") if task == "classification" else (1, "mse")
        net = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Dropout(0.0), nn.Linear(64, outputs))
        built.append(fitkit.Model(net, "cpu").compile("adam", loss, lr=0.01, metrics=[metric] if metric else []))
        return built[-1]

    val = sample(task, rows // 4, seed, 2) if form == "given" else 0.2
    options = {"epochs": epochs, "batch_size": max(32, rows // 8), "verbose": 0, "monitor": f"val_{metric or 'loss'}"}
    options["callbacks"] = [fitkit.EarlyStopping()] * has_stopper
    report = fitkit.compare(
        make, sample(task, rows, seed, 0), val, {"variant": CHANGES[seed % len(CHANGES)]}, **options
    )
    fresh, truths = sample(task, FRESH_ROWS, seed, 1), []
    for histories in report.histories.values():
        models = [model for model in built if any(model.history is history for history in histories)]
        truths.append(np.mean([model.evaluate(fresh, batch_size="full")[metric or "loss"] for model in models]))
    found = []
    for row, truth in zip(report.rows[1:], np.subtract(truths[1:], truths[0]), strict=True):
        right = "better" if (truth > 0) == bool(metric) else "worse"
        is_wrong = row["verdict"] in ("better", "worse") and row["verdict"] != right
        is_found = row["verdict"] == right or (row["verdict"], right) == ("underfits", "worse")
        found.append(
            Outcome(
                row["change_low"] <= truth <= row["change_high"], is_wrong, abs(truth) > REAL * abs(truths[0]), is_found
            )
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--calls", type=int, default=40, help="of compare, for each task, size and stopper")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 400, 2000])
    parser.add_argument("--forms", nargs="+", default=["folds"], choices=["folds", "given", "metric"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| form | task | rows | stopper | intervals | hold the truth | wrong verdicts | real effects found |")
    print("| --- | --- | ---: | --- | ---: | ---: | ---: | ---: |")
    cases = itertools.product(options.forms, ("classification", "regression"), options.rows, (False, True))
    for form, task, rows, has_stopper in cases:
        call = joblib.delayed(partial(outcomes, task, rows, has_stopper, form=form))
        seeds = range(options.first_seed, options.first_seed + options.calls)
        found = [*itertools.chain(*joblib.Parallel(-1)(map(call, seeds)))]
        real = [each.is_found for each in found if each.is_real]
        print(
            f"| {form} | {task} | {rows:,} | {'yes' if has_stopper else 'no'} | {len(found)} | "
            f"{np.mean([each.holds for each in found]):.0%} | {sum(each.is_wrong for each in found)} | "
            f"{sum(real)} of {len(real)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
