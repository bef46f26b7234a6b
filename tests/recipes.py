"""Models with several optimizers or a step of their own, and the plain loops that they must equal."""

import torch
from support import classes
from torch import nn
from torch.nn import functional as F

import fitkit

X, y = classes(24)
REAL = X * 0.5 + 1


def players():
    torch.manual_seed(1)
    return nn.ModuleDict(
        {
            "generator": nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5)),
            "critic": nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)),
        }
    )


def critic_loss(net, real, fake):
    return (F.softplus(-net["critic"](real)) + F.softplus(net["critic"](fake))).mean()


def generator_loss(net, fake):
    return F.softplus(-net["critic"](fake)).mean()


class GAN(fitkit.Model):
    """Its noise comes with the data, so that any number of processes sees the same."""

    def train_step(self, batch):
        fake = self.module["generator"](batch.x)
        of_critic = critic_loss(self.module, batch.y, fake.detach())
        self.minimize(of_critic, "critic.*")
        loss = generator_loss(self.module, fake)
        self.minimize(loss, "generator.*")
        return {"loss": loss, "critic": of_critic}

    def compute_loss(self, batch):
        return generator_loss(self.module, self.module["generator"](batch.x))


def gan(**options):
    return GAN(players(), "cpu").compile({"generator.*": "adam", "critic.*": "sgd"}, **{"lr": 0.05, **options})


class Tagged(nn.Module):
    """A sparse embedding beside dense layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.table, self.hidden, self.head = nn.Embedding(9, 5, sparse=True), nn.Linear(5, 6), nn.Linear(6, 3)

    def forward(self, ids):
        return self.head(self.hidden(self.table(ids).mean(1)).relu())


IDS = torch.randint(9, (24, 4), generator=torch.Generator().manual_seed(0))
THREE = {"table.*": "sparseadam", "hidden.weight": "rmsprop", "*": "adamw"}
