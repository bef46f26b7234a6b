"""Hugging Face's and torchvision's models against the tuned loop, and torchvision's data against a DataLoader's."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, random_split

import fitkit
from benchmarks.loops import plain_fit, slices, tuned_pass
from benchmarks.measure import Case, case_parser, run_cases

parser = case_parser("libraries", __doc__)
parser.add_argument("--mnist", type=Path, help="folder with the IDX files (default: download them)")
options = parser.parse_args()


def fits(name: str, build: Callable[[], nn.Module], x: torch.Tensor, y: torch.Tensor, size: int) -> Iterator[Case]:
    """One epoch under a new AdamW. Both train the same module, which is built outside the clock."""
    if options.only and not any(part in name for part in options.only):
        return
    net = build()
    has_own_loss = isinstance(net, transformers.PreTrainedModel)

    def by_hand() -> None:
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True)
        if not has_own_loss:
            tuned_pass(net, slices(x, y, size, True), optimizer)
            return
        total = torch.zeros(())
        for inputs, labels in slices(x, y, size, True):
            optimizer.zero_grad()
            loss = net(inputs, labels=labels).loss
            loss.backward()
            optimizer.step()
            total += loss.detach()

    def ours() -> None:
        model = fitkit.Model(net, "cpu").compile("adamw", None if has_own_loss else "cross_entropy", lr=1e-4)
        model.fit((x, y), batch_size=size, verbose=0)

    millions = sum(parameter.numel() for parameter in net.parameters()) / 1e6
    yield f"{name}, {millions:.0f}M parameters, {len(x) // size} steps", by_hand, ours


def hugging_face() -> Iterator[Case]:
    small = transformers.GPT2Config(vocab_size=2000, n_positions=64, n_embd=128, n_layer=4, n_head=4)
    llama = transformers.LlamaConfig(
        vocab_size=4000, hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4
    )
    resnet = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    ids, labels = torch.randint(2000, (480, 64)), torch.randint(2, (640,))
    yield from fits("GPT-2", lambda: transformers.GPT2LMHeadModel(small), ids, ids, 16)
    yield from fits("Llama", lambda: transformers.LlamaForCausalLM(llama), ids[:240], ids[:240], 8)
    distilbert = transformers.DistilBertForSequenceClassification
    yield from fits("DistilBERT", lambda: distilbert(transformers.DistilBertConfig()), ids[:32], labels[:32], 8)
    images = torch.randn(640, 3, 64, 64)
    build = transformers.ResNetForImageClassification
    yield from fits("Hugging Face's ResNet-18", lambda: build(resnet), images, labels, 32)


def torchvisions() -> Iterator[Case]:
    from torchvision import datasets, models, transforms

    for side, size, steps in ((32, 64, 20), (64, 32, 20), (224, 16, 4)):
        images, labels = torch.randn(size * steps, 3, side, side), torch.randint(10, (size * steps,))
        yield from fits(f"ResNet-18 on {side} pixels", lambda: models.resnet18(num_classes=10), images, labels, size)
    if options.only and not any(part in "torchvision's MNIST, resized" for part in options.only):
        return
    with tempfile.TemporaryDirectory() as folder:
        (raw := Path(folder, "MNIST", "raw")).mkdir(parents=True)
        for file in options.mnist.glob("*.gz") if options.mnist else ():
            datasets.utils.extract_archive(file, raw)
        mnist = datasets.MNIST(folder, download=options.mnist is None)
    steps = [transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))]
    for name, first, side in (("", [], 28), (", resized", [transforms.Resize(20)], 20)):
        (dataset := copy.copy(mnist)).transform = transforms.Compose([*first, *steps])
        yield tutorial(f"torchvision's MNIST{name}", dataset, side)


def tutorial(name: str, dataset: Any, side: int) -> Case:
    """Five epochs, loaded as every tutorial loads it. The reference is the plain loop over the same loaders."""
    parts = random_split(dataset, [50_000, 10_000])
    train, val = DataLoader(parts[0], 64, shuffle=True), DataLoader(parts[1], 64)

    def network() -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(side**2, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def ours() -> None:
        model = fitkit.Model(network(), "cpu").compile("adam", "cross_entropy", metrics=["accuracy"])
        model.fit(train, val, 5, verbose=0)

    return name, lambda: plain_fit(net := network(), torch.optim.Adam(net.parameters()), train, val, 5), ours


torch.manual_seed(0)
transformers.logging.set_verbosity_error()
fitkit.Model(nn.Linear(2, 2)).compile("adam", "mse").fit(
    (torch.eye(2),) * 2, verbose=0
)  # imports are outside the clock
run_cases(chain(hugging_face(), torchvisions() if find_spec("torchvision") else ()), options)
