"""fitkit against its peers. Each fit runs in a new process, and the contenders take turns."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.measure import timed, with_peak_memory
from benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--mnist", type=Path, help="folder with the IDX files (default: download them)")
parser.add_argument("--fashion-mnist", type=Path, help="the same for Fashion-MNIST")
parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
options = parser.parse_args()


def run_here(workload: str, contender: str, seed: str) -> None:
    work = WORKLOADS[workload]({"mnist": options.mnist, "fashion-mnist": options.fashion_mnist})
    work.device = options.device
    # The first optimizer imports half of torch, and the first use of a GPU loads its libraries.
    net = work.network()
    torch.optim.SGD(net.parameters()).zero_grad()
    if work.device == "cuda":
        net(work.train[0][:2].cuda()).sum().backward()
    torch.manual_seed(int(seed))
    fit = CONTENDERS[contender](work)
    megabytes, (seconds, accuracy) = with_peak_memory(lambda: timed(fit))
    print(json.dumps({"seconds": seconds, "accuracy": float(accuracy), "megabytes": megabytes}))


def run_apart(workload: str, contender: str, seed: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--one", workload, contender, str(seed)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{contender} failed on {workload}:\n{done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def compare_on(workload: str) -> None:
    names = list(dict.fromkeys(["fitkit", *options.contenders]))
    rounds = [{name: run_apart(workload, name, seed) for name in names} for seed in range(options.rounds)]
    print(f"\n| {workload} | seconds | times fitkit's | accuracy | peak MB |\n| --- |{' ---: |' * 4}")
    for name in names:
        seconds, accuracy, megabytes = (median(each[name][key] for each in rounds) for key in rounds[0][name])
        ratio = median(each[name]["seconds"] / each["fitkit"]["seconds"] for each in rounds)
        print(f"| {name} | {seconds:.2f} | {ratio:.1f} | {accuracy:.3f} | {megabytes:.0f} |", flush=True)


if options.one:
    run_here(*options.one)
else:
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    for name in options.workloads:
        compare_on(name)
