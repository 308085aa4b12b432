"""Certifies a small network that tells dresses from shirts."""

from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm.auto import trange

from fastbdl import pacbayes
from fastbdl.datasets import dress_vs_shirt
from fastbdl.models.posterior import GaussianPosterior
from fastbdl.models.seeds import seeded
from fastbdl.plots import pacbayes as plots


def make_model() -> nn.Module:
    """The 784-20-20-20-2 ReLU network."""
    hidden = [part for width in (784, 20, 20) for part in (nn.Linear(width, 20), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(20, 2))


def train_by_sgd(model: nn.Module, x: Tensor, y: Tensor, epochs: int = 20) -> list[float]:
    """Trains the model in place, and returns each epoch's mean loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    with seeded(0):
        for _ in trange(epochs, desc="SGD", unit="epoch"):
            total = 0.0
            for batch in torch.randperm(len(x)).split(100):
                loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item() * len(batch)
            losses.append(total / len(x))
    return losses


def run(out: Path, epochs: int | None = None) -> list[dict[str, str]]:
    """Write the plots and the certificate to `out`, and return the rows of a table of results.

    `epochs` is the length of each optimisation of the bound.
    """
    out.mkdir(parents=True, exist_ok=True)
    train, test = dress_vs_shirt()
    prior = pacbayes.Prior.at_init(make_model, seed=0)
    model = prior.module()
    losses = train_by_sgd(model, *train)
    posterior = pacbayes.optimize_bound(prior, train, start=model, epochs=epochs, seed=0)
    certificate = pacbayes.certify(posterior, prior, train, seed=0)
    certificate.save(out / "pacbayes_certificate.json")
    plots.training_loss(losses).savefig(out / "pacbayes_loss.png")
    plots.bound_progress(posterior.history, certificate).savefig(out / "pacbayes_bound.png")

    def row(name: str, q: GaussianPosterior, proof: pacbayes.Certificate) -> dict[str, str]:
        return {
            "network": name,
            "test error": f"{q.estimate_error(test, passes=50, seed=0).mean:.3f}",
            "certificate": f"{proof.rounded(3):.3f}",
            "confidence": f"{proof.confidence:.0%}",
            "KL": f"{proof.kl:.1f}",
            "rows": str(proof.n),
        }

    first = row("posterior, data-free prior", posterior, certificate)
    learnt = pacbayes.train_certified(make_model, train, epochs=epochs, seed=0)
    error = (model(test[0]).argmax(1) != test[1]).float().mean()
    plain = dict.fromkeys(first, "") | {"network": "trained by SGD", "test error": f"{error:.3f}"}
    return [plain, first, row("posterior, prior learnt on half", *learnt)]
