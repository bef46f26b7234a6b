"""A GAN on MNIST: two optimizers and a step of your own. It draws a grid of digits that no one has written."""

import argparse
from pathlib import Path

import images
import torch
from matplotlib import pyplot
from torch import Tensor, nn
from torch.nn.functional import softplus

import fitkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="folder with the four IDX files (default: download them)")
parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the pictures")
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()
NOISE = 32


class GAN(fitkit.Model):
    def train_step(self, batch: fitkit.Batch) -> dict[str, Tensor]:
        generator, critic = self.module["generator"], self.module["critic"]
        fake = generator(torch.randn(len(batch.x), NOISE, device=self.device))

        critic_loss = softplus(-critic(batch.x)).mean() + softplus(critic(fake.detach())).mean()
        self.minimize(critic_loss, "critic.*")

        loss = softplus(-critic(fake)).mean()
        self.minimize(loss, "generator.*")
        return {"loss": loss, "critic_loss": critic_loss}


def dense(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.LeakyReLU(0.2)]


(digits, _), _ = images.load("mnist", options.data)
torch.manual_seed(0)
generator = nn.Sequential(*dense(NOISE, 256), *dense(256, 512), nn.Linear(512, 784), nn.Tanh())
critic = nn.Sequential(*dense(784, 384), nn.Dropout(0.3), *dense(384, 128), nn.Linear(128, 1))

model = GAN(nn.ModuleDict({"generator": generator, "critic": critic}))
model.compile({"generator.*": "adam", "critic.*": "adam"}, lr=6e-4, momentum=0.5, scheduler=fitkit.warmup_cosine(0.02))
history = model.fit(digits.flatten(1) * 2 - 1, epochs=options.epochs, batch_size=128)
history.plot(path=options.out / "gan_losses.png")

samples = fitkit.Model(generator).predict(torch.randn(80, NOISE))
grid = samples.view(8, 10, 28, 28).transpose(1, 2).reshape(8 * 28, 10 * 28)
pyplot.imsave(options.out / "gan.png", grid.kron(torch.ones(2, 2)), cmap="gray_r", vmin=-1, vmax=1)
print(f"Samples: {options.out / 'gan.png'}")
