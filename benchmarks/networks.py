"""The networks of the wider benchmark. Each gives at least four logits."""

from torch import Tensor, nn
from torch.nn import functional


def tabular() -> nn.Module:
    blocks = [(nn.Linear(inputs, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1)) for inputs in (30, 64)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Linear(64, 4))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 4))


def wide() -> nn.Module:
    return nn.Sequential(nn.Linear(30, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 4))


def large_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def convolutional() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
        for inputs, outputs in ((3, 32), (32, 64))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(30, 48), nn.Linear(48, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48)) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + functional.gelu(block(x))
        return self.last(x)


class Elementwise(nn.Module):
    """Long chains of cheap operators, which a compiler can fuse."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(30, 512), nn.Linear(512, 4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        return self.last((3 * x + 1).clamp(-2, 2) * (x * x + 0.5).rsqrt() - 0.1 * (2 * x - 1).abs())


class Counting(nn.Module):
    """Its Python has a side effect, so it cannot be recorded."""

    def __init__(self) -> None:
        super().__init__()
        self.net, self.calls = tabular(), 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return self.net(x)


class Bag(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.last = nn.Embedding(5000, 32), nn.Linear(32, 4)

    def forward(self, ids: Tensor) -> Tensor:
        return self.last(self.embed(ids).mean(1))


class Recurrent(Bag):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.last(self.lstm(self.embed(ids))[0][:, -1])


class Transformer(Bag):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.last(self.encoder(self.embed(ids)).mean(1))


class Causal(Transformer):
    def forward(self, ids: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.last(self.encoder(self.embed(ids), mask)[:, -1])
