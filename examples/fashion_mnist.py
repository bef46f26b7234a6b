"""A small CNN on Fashion-MNIST, with momentum, weight decay, dropout and the strike rule."""

import argparse
from pathlib import Path

import images
import torch
from torch import nn

import fitkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="folder with the four IDX files (default: download them)")
parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plot")
options = parser.parse_args()

data, test = images.load("fashion-mnist", options.data)

torch.manual_seed(0)
net = nn.Sequential(
    *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.3)),
    nn.Linear(128, 10),
)
model = fitkit.Model(net)
model.compile("sgd", "cross_entropy", weight_decay=1e-4, momentum=0.9, lr=0.03, metrics=["accuracy"])
model.summary()

# The second epoch that fails to beat the best by 0.001 ends the fit, even if a good one lay between.
strikes = fitkit.EarlyStopping(patience=2, min_delta=1e-3, consecutive=False)
history = model.fit(data, 0.1, epochs=8, callbacks=[strikes], batch_size=64)
history.plot(path=options.out / "fashion_mnist.png")

print(f"Test accuracy: {model.evaluate(test)['accuracy']:.2%}")
print(f"Plot: {options.out / 'fashion_mnist.png'}")
