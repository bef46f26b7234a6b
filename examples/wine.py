"""Watch weight decay shrink a layer, then train a classifier that stops itself.

The data is the UCI wine set (Forina et al.), as scikit-learn ships it.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from torch import nn

import fitkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plots")
out = parser.parse_args().out


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(13, 10), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(10, 10), nn.ReLU(), nn.Dropout(0.1)),
        nn.Linear(10, 3),
    )


X, y = load_wine(return_X_y=True)

print("1. Raw features, with weight decay from epoch 51\n")
model = fitkit.Model(network()).compile("adam", "cross_entropy", lr=1e-3)
callbacks = [fitkit.Schedule(weight_decay={51: 0.01}), fitkit.WeightNormLogger("0", every=10)]
history = model.fit((X, y), epochs=100, callbacks=callbacks, batch_size="full", verbose=0)
for epoch, norm in history.points("weight_norm/0.weight"):
    print(f"epoch {epoch:3}  decay {history['weight_decay'][epoch - 1]:<4}  first layer's norm {norm:.3f}")
history.plot("loss", "weight_norm/0.weight", path=out / "wine_decay.png")

print("\n2. Standardized features, with early stopping\n")
X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)

model = fitkit.Model(network(), preprocess=True).compile("adam", "cross_entropy", lr=3e-3, metrics=["accuracy"])
stopper = fitkit.EarlyStopping(patience=15, min_delta=1e-3)
history = model.fit((X, y), val=0.2, epochs=500, callbacks=[stopper], batch_size=16)
history.plot(path=out / "wine.png")

print(f"\nTest accuracy: {model.evaluate((X_test, y_test))['accuracy']:.1%}")
print(f"Plots: {out / 'wine_decay.png'} and {out / 'wine.png'}")
