"""Fits that must come out the same alone and under torchrun. Each process saves what it got."""

import os
import warnings

import torch
from recipes import IDS, THREE, Tagged, gan
from sklearn import metrics as sk
from support import Echo, Interrupt, Script, batches, classes, fit, model, network, weights, with_forward
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset, TensorDataset
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassStatScores

import fitkit

X, y = DATA = classes(41)
ROWS = list(zip(X, y, strict=True))
HEADS = X, (y, y.where(X[:, 0] > 0.8, -100))
RANK = int(os.environ.get("RANK", "0"))


def outcome(train, val=DATA, callbacks=(), fit_options=None, **options):
    fitted = model(**{"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "metrics": ["accuracy", "auroc"], **options})
    history = fit(fitted, train, val, 3, callbacks, **{"batch_size": 10, **(fit_options or {})})
    return {"weights": weights(fitted), "history": history.history}


def with_own_step():
    fitted = gan(clip_grad_norm=0.3, l1=0.01, scheduler=fitkit.warmup_cosine(0.2))
    fitted.module["critic"][0].bias.data += RANK  # all start from the weights of rank 0
    history = fit(fitted, (X, X + 1), DATA, 3, batch_size=13)
    return {"weights": weights(fitted), "history": history.history}


def same_as_alone():
    warnings.filterwarnings("ignore", "None of the inputs have requires_grad|No (posi|nega)tive samples")
    torch.manual_seed(0)
    unfreeze = fitkit.LambdaCallback(on_epoch_begin=lambda epoch, logs: late[0].requires_grad_(epoch > 1))
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0, 0.5]))
    return {
        "arrays": outcome(DATA, 0.25, metrics=[MulticlassF1Score(3)]),
        "seeded": outcome(DATA, fit_options={"seed": 1, "batch_size": 7, "class_weight": "balanced"}, l1=0.01),
        "ignored": outcome(
            (X, y.where(X[:, 0] > 0.3, -100)), loss=weighted, accumulate=2, fit_options={"batch_size": 4}
        ),
        "loader": outcome(DataLoader(ROWS, 10, shuffle=True), DataLoader(ROWS, 8)),
        "heads": outcome(
            HEADS,
            HEADS,
            net=with_forward(lambda self, x: (self.b(x), self.b(self.a(x)))),
            loss=["cross_entropy", lambda output, target: F.cross_entropy(output, target)],
            metrics={0: [sk.accuracy_score, lambda output, target: output.std()], 1: ["iou"]},
            accumulate=2,
        ),
        "three optimizers": outcome(
            (IDS, y[:24]), (IDS, y[:24]), net=Tagged(), optimizer=THREE, lr=0.01, clip_grad_norm=0.1, accumulate=2
        ),
        "l1 on an unused weight": outcome(DATA, net=with_forward(lambda self, x: self.b(x)), l1=0.01),
        "reentrant": outcome(
            DATA, net=with_forward(lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=True)), accumulate=2
        ),
        "one validation row": outcome(DATA, (X[:3], y[:3]), metrics=["auroc", MulticlassAUROC(3) * 2, "f1"]),
        "own step": with_own_step(),
        "further set": outcome(DATA, callbacks=[fitkit.Evaluate(half=(X[:21], y[:21])), fitkit.TimeLimit(0)]),
        "rows": outcome([{"input": x, "labels": label} for x, label in ROWS], 0.25),
        "list": outcome(batches(X, y, size=10)),
        "stopped": outcome(DATA, callbacks=[Script([1, 2, 3]), fitkit.EarlyStopping(patience=1)]),
        "unfrozen": outcome(DATA, net=(late := network()), callbacks=[unfreeze]),
    }


def particular_to_ranks():
    def noisy(*callbacks):
        return outcome(DATA, callbacks=callbacks, net=network(0.3, batch_norm=True))

    whole = noisy()
    try:
        noisy(fitkit.Checkpoint("run.pt", every=5, every_steps=3), fitkit.CSVLogger("log.csv"), Interrupt(3))
    except KeyboardInterrupt:
        resumed = noisy(fitkit.Checkpoint("run.pt", resume=True), fitkit.CSVLogger("log.csv"))
    flags = [[1.0, 0.0]] * 3, [0, 1, 1]
    fitted = model(Echo(), metrics=["accuracy"])
    stop = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(fitted, "stop_training", RANK == 1))
    thirds = fitted.fit(flags, flags, 5, [stop])
    early = fitkit.LambdaCallback(on_train_begin=lambda logs: RANK == 1 and fitted.fit_state.stop("early_stopping"))
    is_early = fit(fitted, flags, callbacks=early).stop_reason == "early_stopping"
    return {"is_early": is_early, "whole": whole, "resumed": resumed, "thirds": thirds["val_accuracy"]}


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def refusals():
    """Each is raised on both ranks, and leaves the job able to go on."""
    rows, found = TensorDataset(X, y), []
    in_batches = DataLoader(rows, batch_sampler=BatchSampler(DistributedSampler(rows), 4, False))
    for train, val, callbacks in [
        (Subset(rows, range(RANK, 30 + RANK)), None, []),
        (DATA, (X + RANK, y), []),
        (in_batches, None, []),
        (Wrapper(in_batches), None, []),
        (DATA, DATA, [fitkit.Checkpoint("run.pt", resume=True)]),
    ]:
        try:
            fit(model(), train, val, 9, callbacks)
        except ValueError as error:
            found.append(str(error))
    return found


def supports():
    """`evaluate` involves no other process, whether one calls it or both do."""
    fitted = model(metrics={"counts": MulticlassStatScores(3, average="micro")})
    return [fitted.evaluate(DATA)["counts/4"] for _ in range(1 + RANK)][-1]


if __name__ == "__main__":
    torch.save({"same": same_as_alone(), **particular_to_ranks(), "support": supports()}, f"rank{RANK}.pt")
    torch.save(refusals(), f"refusals{RANK}.pt")
    # Last, rank 1 fails in the middle of an epoch while rank 0 goes on.
    outcome(DATA, callbacks=[fitkit.LambdaCallback(on_train_batch_begin=lambda batch, logs: 1 / (batch * RANK - 2))])
