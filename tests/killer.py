"""Kills forked runs of the resumable script at random moments, then lets each finish."""

import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from resumable import train

torch.set_num_threads(1)  # a pool of threads does not survive a fork
torch.optim.SGD([torch.zeros(1)]).zero_grad()  # the slow imports, once for all forks
root = Path(sys.argv[1])


def run(folder, prepare=lambda: None):
    if not (child := os.fork()):
        try:
            prepare()
            train(root / folder)
        except BaseException as error:
            print(folder, repr(error), flush=True)
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_within(seconds):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the kernel ends the process, with no clean-up
    signal.setitimer(signal.ITIMER_REAL, seconds)


def signal_within(number, seconds):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


start = time.monotonic()
assert run("whole") == 0
duration, moments, kills = time.monotonic() - start, random.Random(0), 0
while kills < 20:
    folder, delay = f"killed{kills}-{time.monotonic_ns()}", moments.uniform(0.001, duration)
    kills += run(folder, lambda delay=delay: die_within(delay)) == -signal.SIGALRM
    assert run(folder) == 0

# With a signal that it can catch, a run must save first.
for attempt in range(20):
    number, delay = (signal.SIGTERM, signal.SIGINT)[attempt % 2], moments.uniform(0, duration / 2)
    code = run(folder := f"signalled{attempt}", lambda n=number, d=delay: signal_within(n, d))
    assert code in (0, -signal.SIGTERM if number == signal.SIGTERM else 1), code
    assert run(folder) == 0

# A limit on file size fails a write part-way, as a full disk does. The first checkpoints are the smallest.
size = (root / "whole" / "run.pt").stat().st_size - 2000
assert run("full", lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))) == 1
assert (root / "full" / "run.pt").exists()
assert run("full") == 0
