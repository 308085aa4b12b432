"""A Fashion-MNIST classifier by SVGD, with its calibration beside that of one of its networks.

    python examples/svgd_fashion_mnist.py --data /usr/share/datasets/fashion-mnist

Without --data, torchvision downloads the ten classes. --dress takes the two that fastbdl ships.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from torch import nn

import fastbdl
from fastbdl import datasets, plots
from fastbdl.svgd import CategoricalMixture


def network(classes):
    hidden = nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(100, classes))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
parser.add_argument("--dress", action="store_true", help="only Dress against Shirt, 2,000 rows")
parser.add_argument("--particles", type=int, default=8)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

train, (x, y) = datasets.dress_vs_shirt() if args.dress else datasets.fashion_mnist(args.data)
fit = fastbdl.train_svgd(
    train,
    nn.CrossEntropyLoss(),
    args.epochs,
    args.particles,
    network,
    int(y.max()) + 1,
    batch_size=128,
    seed=0,
)

together = fit.predictive(x)
mixtures = {
    f"{args.particles} particles": together,
    "one of them": CategoricalMixture(together.log_probs[:, :1]),
}
figure = Figure(figsize=(10, 4), layout="constrained")
reliability, entropies = figure.subplots(1, 2)
for name, mixture in mixtures.items():
    print(f"{name}:", ", ".join(f"{key} {value:.3f}" for key, value in mixture.metrics(y).items()))
    plots.calibration(mixture, y, label=name, ax=reliability)

entropy, is_right = together.entropy(), together.prob.argmax(1) == y
entropies.hist([entropy[is_right], entropy[~is_right]], 20, density=True, label=["right", "wrong"])
entropies.set(xlabel="predictive entropy (nats)", ylabel="density of test images")
entropies.legend()
figure.savefig(args.out / "fashion_mnist_calibration.png")
