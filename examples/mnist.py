"""A network overfits MNIST, dropout holds it back, and early stopping saves the rest of the time."""

import argparse
from pathlib import Path

import images
import torch
from torch import nn

import fitkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="folder with the four IDX files (default: download them)")
parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plot")
parser.add_argument("--epochs", type=int, default=40)
options = parser.parse_args()

data, test = images.load("mnist", options.data)
train, val = fitkit.split(data, 0.1)

runs = {
    "baseline": (0.0, []),
    "dropout 0.5": (0.5, []),
    "dropout 0.5, early stopping": (0.5, [fitkit.EarlyStopping(patience=5)]),
}
histories, accuracies = {}, {}
for name, (dropout, callbacks) in runs.items():
    print(f"\n{name}")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Dropout(dropout), nn.Linear(256, 10))
    model = fitkit.Model(net).compile("adam", "cross_entropy", metrics=["accuracy"])
    histories[name] = model.fit(train, val, options.epochs, callbacks, batch_size=128)
    accuracies[name] = model.evaluate(test)["accuracy"]
    print(histories[name].diagnose())

fitkit.plot(histories, "val_loss", path=options.out / "mnist.png")
print()
for name, accuracy in accuracies.items():
    print(f"Test accuracy, {name}: {accuracy:.2%}")
print(f"Plot: {options.out / 'mnist.png'}")
