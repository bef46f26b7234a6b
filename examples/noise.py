"""With targets that are pure noise, all that a network learns is overfitting. Which brake stops it?"""

import argparse
from pathlib import Path

import torch
from torch import nn

import fitkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plots")
parser.add_argument("--seeds", type=int, default=5)
options = parser.parse_args()

torch.manual_seed(0)
X, y = torch.randn(120, 8), torch.randn(120, 1)


def build() -> fitkit.Model:
    net = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Dropout(0.0), nn.Linear(128, 1))
    return fitkit.Model(net).compile("adam", "mse", lr=0.01)


vary = {"weight_decay": [0.1], "dropout": [0.5]}
report = fitkit.compare(build, (X, y), 0.2, vary, seeds=options.seeds, epochs=400, batch_size="full")

print(report)
print(f"\nBaseline: {report.histories['baseline'][0].diagnose()}")
report.plot(path=options.out / "noise.png")
report.plot_changes(options.out / "noise_changes.png")
print(f"Plots: {options.out / 'noise.png'} and {options.out / 'noise_changes.png'}")
