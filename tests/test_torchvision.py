"""torchvision's own data sets, on files made here: read once where that is safe, with the loader's own batches."""

import pickle
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_weights, by_hand, fit, model
from torch import nn, optim
from torch.utils.data import DataLoader, SubsetRandomSampler, random_split

import fitkit
from fitkit.data import caching

torchvision = pytest.importorskip("torchvision")
datasets, T, v2 = torchvision.datasets, torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
ROWS = 48
PIXELS = np.random.default_rng(0).integers(256, size=(ROWS, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(ROWS) % 3


def mnist(folder, transform, **options):
    (raw := folder / "MNIST" / "raw").mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 2051, ROWS, 28, 28) + PIXELS[:, 0, :28, :28].tobytes()
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, ROWS) + bytes(LABELS.tolist()))
    return datasets.MNIST(folder, transform=transform, **options)


def cifar(folder, transform):
    (batches := folder / "cifar-10-batches-py").mkdir(exist_ok=True)
    (batches / "test_batch").write_bytes(pickle.dumps({"data": PIXELS.reshape(ROWS, -1), "labels": LABELS.tolist()}))
    with pytest.MonkeyPatch.context() as patch:  # the checksums are those of the real files
        patch.setattr(datasets.CIFAR10, "_check_integrity", lambda self: True)
        patch.setattr(datasets.CIFAR10, "_load_meta", lambda self: None)
        return datasets.CIFAR10(folder, train=False, transform=transform)


def image_folder(folder, transform):
    for row, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (place := folder / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        T.functional.to_pil_image(torch.from_numpy(pixels)).save(place / f"{row}.png")
    return datasets.ImageFolder(folder / "images", transform)


FIXED = {
    "ToTensor": T.ToTensor,
    "Normalize": lambda: T.Compose([T.ToTensor(), T.Normalize([0.4], [0.3])]),
    "v2": lambda: v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.3])]),
    "Resize": lambda: T.Compose([T.Resize(12), T.CenterCrop(10), T.ToTensor()]),
    "Lambda": lambda: T.Compose([T.ToTensor(), T.Lambda(lambda x: x.view(-1) * 2), torch.flatten]),
}
RANDOM = {
    "flip": lambda: T.Compose([T.RandomHorizontalFlip(), T.ToTensor()]),
    "rare": lambda: v2.Compose([T.ToTensor(), v2.RandomApply([v2.GaussianBlur(3)], 0.05)]),
    "noise": lambda: T.Compose([T.ToTensor(), T.Lambda(lambda x: x + torch.randn_like(x))]),
    "rare noise": lambda: T.Compose([T.ToTensor(), lambda x: x.clone().exponential_() if x[0, 0, 0] < 0.1 else x]),
    "numpy": lambda: T.Compose([T.ToTensor(), lambda x: x * np.random.rand()]),
    "subclass": lambda: type("ToTensor", (T.ToTensor,), {"__call__": lambda _, x: T.ToTensor()(x) * torch.rand(1)})(),
}


def batches_seen(dataset, fast, edit=None, hook="on_epoch_end"):
    """Every training batch of three epochs, and the note of `explain` on the training data."""
    torch.manual_seed(0), np.random.seed(0)
    seen, (train, val) = [], random_split(dataset, [40, 8])
    net = nn.Sequential(nn.Flatten(), nn.Unflatten(1, (1, -1)), nn.AdaptiveAvgPool1d(6), nn.Flatten(), nn.Linear(6, 3))
    fitted = model(net, fast=fast, augment=lambda batch: seen.append((batch.x.clone(), batch.y.clone())) or batch)
    change = fitkit.LambdaCallback(**{hook: lambda number, *_: edit and number == 2 and edit(dataset, train)})
    history = fit(fitted, DataLoader(train, 8, shuffle=True), val, 3, change)
    return (seen, history["val_loss"]), fitted.explain().shortcuts[0]


def assert_same_batches(first, second):
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1] == pytest.approx(second[1])


@pytest.mark.parametrize("name", [*FIXED, *RANDOM])
@pytest.mark.parametrize("make", [mnist, cifar, image_folder])
def test_only_fixed_transforms_are_read_once_and_the_batches_are_the_loaders(make, name, tmp_path):
    dataset = make(tmp_path, (FIXED | RANDOM)[name]())
    (found, shortcut), (expected, _) = batches_seen(dataset, True), batches_seen(dataset, False)
    assert_same_batches(found, expected)
    assert shortcut.ran is (name in FIXED) and re.search(
        "read once" if name in FIXED else "random|fixed", shortcut.note
    )


EDITS = {
    "transform": lambda data, subset: setattr(data, "transform", T.Compose([T.Resize(9), T.ToTensor()])),
    "a random step": lambda data, subset: data.transform.transforms.append(T.RandomVerticalFlip()),
    "an option": lambda data, subset: data.transform.transforms[1].mean.__setitem__(0, 0.9),
    "labels": lambda data, subset: setattr(data, "targets", [0] * ROWS),
    "target_transform": lambda data, subset: setattr(data, "target_transform", lambda label: 2 - label),
    "indices": lambda data, subset: setattr(subset, "indices", list(range(40))),
}
BETWEEN_EPOCHS = {
    "pixels in place": lambda data, subset: data.data[:30].__setitem__(..., 7),
    "labels in place": lambda data, subset: data.targets.__setitem__(
        subset.indices[0], (data.targets[subset.indices[0]] + 1) % 3
    ),
    "indices in place": lambda data, subset: subset.indices.reverse(),
}


@pytest.mark.parametrize("make", [mnist, cifar])
@pytest.mark.parametrize(
    ("edit", "hook"),
    [*((edit, "on_optimizer_step") for edit in EDITS), *((edit, "on_epoch_end") for edit in EDITS | BETWEEN_EPOCHS)],
)
def test_a_change_by_a_callback_takes_effect(edit, hook, make, tmp_path):
    def run(fast, change):
        return batches_seen(make(tmp_path, FIXED["Normalize"]()), fast, change, hook)[0]

    change = (EDITS | BETWEEN_EPOCHS)[edit]
    assert_same_batches(found := run(True, change), run(False, change))
    assert found[1] != run(True, None)[1]


@pytest.mark.parametrize("name", ["Lambda", "rare noise"])
def test_workers_do_the_reading_and_notice_random_draws(name, tmp_path):
    loader = DataLoader(image_folder(tmp_path, (FIXED | RANDOM)[name]()), 8, num_workers=1)
    fit(fitted := model(nn.Sequential(nn.Flatten(), nn.Linear(3072, 3))), loader, epochs=2)
    assert fitted.explain().shortcuts[0].ran is (name in FIXED)


def test_what_is_too_large_or_read_only_once_is_left_to_the_loader(tmp_path, monkeypatch):
    fitted = model(nn.Sequential(nn.Flatten(), nn.Linear(100, 3)))
    fit(fitted, mnist(tmp_path, FIXED["Resize"]()))
    assert "too few" in fitted.explain().shortcuts[0].note
    monkeypatch.setattr(caching, "_total_memory", lambda: 10_000)
    for name in ("Normalize", "Resize"):
        assert "a quarter of the memory" in batches_seen(mnist(tmp_path, FIXED[name]()), True)[1].note


def test_a_subclass_of_a_data_set_is_left_to_the_loader(tmp_path):
    dataset = mnist(tmp_path, T.ToTensor())
    dataset.__class__ = type("Digits", (datasets.MNIST,), {})
    (found, shortcut), (expected, _) = batches_seen(dataset, True), batches_seen(dataset, False)
    assert_same_batches(found, expected)
    assert not shortcut.ran and "a Digits is not known to give the same items" in shortcut.note


def test_an_array_that_does_not_hold_bytes_is_left_to_the_loader(tmp_path):
    dataset = mnist(tmp_path, T.ToTensor())
    dataset.data = dataset.data / 255
    (found, shortcut), (expected, _) = batches_seen(dataset, True), batches_seen(dataset, False)
    assert_same_batches(found, expected)
    assert not shortcut.ran and "not tensors made from bytes" in shortcut.note


def test_a_transform_that_is_not_the_same_for_each_pixel_is_left_to_the_loader(tmp_path):
    means = torch.linspace(0, 1, 28).view(1, 28, 1)  # one for each line of the image
    dataset = mnist(tmp_path, T.Compose([T.ToTensor(), v2.Normalize([0.0], [1.0])]))
    dataset.transform.transforms[1].mean = means
    (found, shortcut), (expected, _) = batches_seen(dataset, True), batches_seen(dataset, False)
    assert_same_batches(found, expected)
    assert not shortcut.ran and "not the rows of its array" in shortcut.note


def test_a_broken_file_that_the_loader_never_reads_does_no_harm(tmp_path):
    def run(fast):
        loader = DataLoader(dataset, 8, sampler=SubsetRandomSampler(range(1, ROWS)))
        torch.manual_seed(0)
        fit(fitted := model(nn.Sequential(nn.Flatten(), nn.Linear(3072, 3)), fast=fast), loader, epochs=3)
        return fitted

    dataset = image_folder(tmp_path, T.ToTensor())
    Path(dataset.samples[0][0]).write_bytes(b"no image")
    assert_same_weights(fitted := run(True), run(False))
    assert "reading all of it raised" in fitted.explain().shortcuts[0].note


def test_predict_and_evaluate_give_the_loaders_results(tmp_path):
    dataset, net = mnist(tmp_path, FIXED["Normalize"]()), nn.Sequential(nn.Flatten(), nn.Linear(784, 3))
    torch.testing.assert_close(model(net).predict(dataset), net(torch.stack([x for x, _ in dataset])))
    assert model(net).evaluate(dataset) == pytest.approx(model(net, fast=False).evaluate(dataset))


def test_a_resnet_gives_the_plain_loops_weights():
    nets, (x, y) = [], (torch.from_numpy(PIXELS[:32]) / 255, torch.from_numpy(LABELS[:32]))
    for _ in range(2):
        torch.manual_seed(0)
        nets.append(torchvision.models.resnet18(num_classes=3))
    fit(model(nets[0], "sgd", lr=1e-3), (x, y), batch_size="full")
    by_hand(nets[1], optim.SGD(nets[1].parameters(), 1e-3), [(x, y)], 1)
    assert_same_weights(*nets, tolerance=1e-3)
