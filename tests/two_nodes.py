"""One job for two torchrun agents. The second one's process may be sent a signal after some step."""

import os
import signal
import sys

import torch
from support import classes, fit, model, network, weights

import fitkit


def die(step):
    if sys.argv[1:] and os.environ["RANK"] == "1" and step == int(sys.argv[2]):
        os.kill(os.getpid(), signal.Signals[sys.argv[1]])


fitted = model(network(0.3, batch_norm=True), metrics=["f1"])
callbacks = [fitkit.Checkpoint("run.pt", resume=True), fitkit.LambdaCallback(on_optimizer_step=die)]
history = fit(fitted, classes(100), 0.2, 4, callbacks, batch_size=8, seed=0)
torch.save((weights(fitted), history.history), "final.pt")
try:
    fit(fitted.set(lr=0.5), classes(100), 0.2, 4, callbacks[:1])
except ValueError:
    pass  # the job must still end
else:
    sys.exit("The resume was not refused.")
