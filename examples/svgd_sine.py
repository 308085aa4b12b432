"""The sine experiment of Push's SVGD tutorial, with only the import changed.

    python examples/svgd_sine.py --particles 8 --epochs 2000 --checkpoint sine.pt

Stop it at any moment and run it again: with --checkpoint it goes on from where it was.
"""

import argparse
import math
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from fastbdl import plots, train_svgd
from fastbdl.datasets import SineNet, sine_data

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--particles", type=int, default=8)
parser.add_argument("--epochs", type=int, default=2000)
parser.add_argument("--lengthscale", type=float, help="the tutorial has 0.5; default: median rule")
parser.add_argument("--checkpoint", type=Path)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

x, y = sine_data(seed=0)
fit = train_svgd(
    DataLoader(TensorDataset(x, y), batch_size=512, shuffle=True),
    torch.nn.MSELoss(),
    args.epochs,
    args.particles,
    SineNet,
    *(4, 1, 1, 64),
    lengthscale="median" if args.lengthscale is None else args.lengthscale,
    lr=1e-2,
    seed=0,
    checkpoint=args.checkpoint,
)

print(f"route: {fit.route}")
print(f"RMSE against sin x: {(fit.posterior_pred(x)['mean'] - x.sin()).square().mean().sqrt():.3f}")
for name, value in fit.evaluate(sine_data(seed=1)).items():
    print(f"{name} on new noise: {value:.3f}")

grid = torch.linspace(-8 * math.pi, 8 * math.pi, 1000)[:, None]
figure = plots.predictive_bands(fit, grid, data=(x, y))
figure.axes[0].set_ylim(-6, 6)
figure.savefig(args.out / "sine_bands.png")
plots.svgd_history(fit).savefig(args.out / "sine_history.png")
