"""The sine experiment: noisy samples of sin x, and the network that fits them."""

import math

import torch
from torch import Tensor, nn

from fastbdl.models.seeds import derive_seed, resolve_seed

SINE_LIMIT = 2 * math.pi


def sine_data(
    rows: int = 2048, noise: float = 0.05, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    """Evenly spaced x from -2 pi to 2 pi, and y = sin x + N(0, noise^2); both (rows, 1).

    >>> x, y = sine_data(seed=0)
    >>> x.shape, round((y - x.sin()).std().item(), 2)
    (torch.Size([2048, 1]), 0.05)
    """
    generator = torch.Generator().manual_seed(derive_seed(resolve_seed(seed), "sine"))
    x = torch.linspace(-SINE_LIMIT, SINE_LIMIT, rows, device="cpu")[:, None]
    return x, x.sin() + noise * torch.randn(x.shape, generator=generator, device="cpu")


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(nn.ReLU()(self.first(x)))


class SineNet(nn.Module):
    """Linear(inputs, width), `blocks` of [Linear, ReLU, Linear], and Linear(width, outputs).

    >>> sum(weight.numel() for weight in SineNet(4, 1, 1, 64).parameters())
    33473
    """

    def __init__(self, blocks: int = 4, inputs: int = 1, outputs: int = 1, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(blocks)))
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)))
