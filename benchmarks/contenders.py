"""Each contender, used as its own documentation shows.

A contender does its imports and builds its model, then returns the function that is timed: one whole
fit, with validation each epoch and accuracy on both sides, which gives the last validation accuracy.
"""

import logging
import os
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.loops import Fit, plain_fit, slices, tuned_pass
from benchmarks.workloads import Workload


def loaders(work: Workload) -> tuple[Any, Any]:
    train = DataLoader(TensorDataset(*work.train), work.batch_size, shuffle=True)
    return train, DataLoader(TensorDataset(*work.val), work.batch_size)


class OwnForward(nn.Module):
    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def with_fitkit(work: Workload, own_class_and_loader: bool = False) -> Fit:
    import fitkit

    net = OwnForward(work.network()) if own_class_and_loader else work.network()
    model = fitkit.Model(net, work.device).compile(
        work.optimizer, "cross_entropy", metrics=["accuracy"], **work.options
    )
    data = loaders(work) if own_class_and_loader else (work.train, work.val)
    return lambda: model.fit(*data, work.epochs, batch_size=work.batch_size)["val_accuracy"][-1]


def by_hand(work: Workload) -> Fit:
    net = work.network()
    return partial(
        plain_fit, net, work.optimizer(net.parameters(), **work.options), *loaders(work), work.epochs, work.device
    )


def by_hand_tuned(work: Workload) -> Fit:
    net = work.network()
    optimizer = work.optimizer(net.parameters(), fused=True, **work.options)

    def fit() -> float:
        X, y, X_val, y_val = (part.to(work.device) for part in (*work.train, *work.val))
        for _ in range(work.epochs):
            tuned_pass(net, slices(X, y, work.batch_size, True), optimizer)
            _, accuracy = tuned_pass(net, slices(X_val, y_val, work.batch_size, False))
        return accuracy

    return fit


def with_keras(work: Workload, backend: str) -> Fit:
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("KERAS_TORCH_DEVICE", work.device)
    os.environ.setdefault("JAX_PLATFORMS", work.device)
    import keras

    keras.utils.set_random_seed(torch.initial_seed())
    # torch's weight_decay adds decay * w to the gradient, as a penalty of half that factor does.
    penalty = keras.regularizers.L2(work.options["weight_decay"] / 2)
    decay = {"kernel_regularizer": penalty, "bias_regularizer": penalty}
    kinds = {
        "dense": lambda _, units: keras.layers.Dense(units, **decay),
        "conv": lambda _, filters: keras.layers.Conv2D(filters, 3, padding="same", **decay),
        "relu": keras.layers.ReLU,
        "dropout": keras.layers.Dropout,
        "pool": keras.layers.MaxPooling2D,
        "flatten": keras.layers.Flatten,
    }
    train, val = ((X.movedim(1, -1).contiguous().numpy(), y.numpy()) for X, y in (work.train, work.val))
    model = keras.Sequential([keras.Input(train[0].shape[1:]), *(kinds[kind](*sizes) for kind, *sizes in work.layers)])
    if work.optimizer is torch.optim.Adam:
        optimizer = keras.optimizers.Adam(work.options["lr"])
    else:
        optimizer = keras.optimizers.SGD(work.options["lr"], work.options["momentum"])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    options = {"batch_size": work.batch_size, "epochs": work.epochs, "validation_data": val, "verbose": 0}
    return lambda: model.fit(*train, **options).history["val_accuracy"][-1]


def with_lightning(work: Workload) -> Fit:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = work.network()

        def step(self, batch: Any, prefix: str) -> torch.Tensor:
            output = self.net(batch[0])
            loss, accuracy = (functional.cross_entropy(output, batch[1]), (output.argmax(1) == batch[1]).float().mean())
            self.log_dict({f"{prefix}loss": loss, f"{prefix}accuracy": accuracy}, on_step=False, on_epoch=True)
            return loss

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.step(batch, "")

        def validation_step(self, batch: Any) -> None:
            self.step(batch, "val_")

        def configure_optimizers(self) -> Any:
            return work.optimizer(self.parameters(), **work.options)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        max_epochs=work.epochs, accelerator=work.device, devices=1, num_sanity_val_steps=0, **quiet
    )
    module = Classifier()

    def fit() -> float:
        trainer.fit(module, *loaders(work))
        return float(trainer.callback_metrics["val_accuracy"])

    return fit


def with_skorch(work: Workload) -> Fit:
    import skorch
    from skorch.helper import predefined_split

    net = skorch.NeuralNetClassifier(
        work.network(),
        criterion=nn.CrossEntropyLoss,
        optimizer=work.optimizer,
        **{f"optimizer__{name}": value for name, value in work.options.items()},
        max_epochs=work.epochs,
        batch_size=work.batch_size,
        iterator_train__shuffle=True,
        train_split=predefined_split(skorch.dataset.Dataset(*work.val)),
        callbacks=[skorch.callbacks.EpochScoring("accuracy", on_train=True, lower_is_better=False)],
        device=work.device,
        verbose=0,
    )
    return lambda: net.fit(*work.train).history[-1, "valid_acc"]


def with_poutyne(work: Workload) -> Fit:
    import poutyne

    net = work.network()
    optimizer = work.optimizer(net.parameters(), **work.options)
    model = poutyne.Model(net, optimizer, "cross_entropy", batch_metrics=["accuracy"], device=torch.device(work.device))
    return lambda: model.fit_generator(*loaders(work), epochs=work.epochs, verbose=False)[-1]["val_acc"] / 100


def with_ignite(work: Workload) -> Fit:
    from ignite import engine, metrics

    net, (train, val) = work.network(), loaders(work)
    optimizer, criterion = work.optimizer(net.parameters(), **work.options), nn.CrossEntropyLoss()
    trainer = engine.create_supervised_trainer(
        net, optimizer, criterion, work.device, output_transform=lambda x, y, output, loss: (output, y, loss.item())
    )
    metrics.Accuracy(lambda step: step[:2]).attach(trainer, "accuracy")
    metrics.Average(lambda step: step[2]).attach(trainer, "loss")
    scores = {"accuracy": metrics.Accuracy(), "loss": metrics.Loss(criterion)}
    evaluator = engine.create_supervised_evaluator(net, scores, work.device)
    trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, lambda: evaluator.run(val))

    def fit() -> float:
        trainer.run(train, max_epochs=work.epochs)
        return float(evaluator.state.metrics["accuracy"])

    return fit


CONTENDERS: dict[str, Any] = {
    "fitkit": with_fitkit,
    "fitkit-class-loader": partial(with_fitkit, own_class_and_loader=True),
    "hand": by_hand,
    "hand-tuned": by_hand_tuned,
    "keras-jax": partial(with_keras, backend="jax"),
    "keras-torch": partial(with_keras, backend="torch"),
    "lightning": with_lightning,
    "skorch": with_skorch,
    "poutyne": with_poutyne,
    "ignite": with_ignite,
}
