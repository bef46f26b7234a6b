"""A training script for the tests to run, kill and run again."""

import json
import sys
from pathlib import Path

import torch
from support import classes, fit, model, network

import fitkit


def train(folder, epochs=6, extra=()):
    folder, fitted = (Path(folder), model(network(0.3, batch_norm=True), "sgd", momentum=0.9, lr=0.05, metrics=["f1"]))
    callbacks = [
        fitkit.Checkpoint(folder / "run.pt", resume=True, every_steps=3),
        fitkit.CSVLogger(folder / "log.csv"),
        fitkit.SaveBest(folder / "best.pt"),
        fitkit.EarlyStopping(patience=10),
        fitkit.Schedule(weight_decay={3: 0.01}),
    ]
    history = fit(fitted, classes(100), 0.2, epochs, [*callbacks, *extra], batch_size=8)
    torch.save(fitted.module.state_dict(), folder / "final.pt")
    (folder / "history.json").write_text(json.dumps(history.history))


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
