"""What a user could write for an MLP with Gaussian weights. Each has its own generator."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.networks import linears


def layer_means(model):
    return [
        (layer.weight.detach().clone(), layer.bias.detach().clone()) for layer in linears(model)
    ]


def _errors(layers, x, y):
    for i, (weight, bias) in enumerate(layers):
        x = F.linear(x.relu() if i else x, weight, bias)
    return (x.argmax(1) != y).sum()


def loop_counts(means, std, x, y, draws):
    def draw(mean):
        return torch.randn_like(mean).mul_(std).add_(mean)

    def run():
        networks = ([(draw(w), draw(b)) for w, b in means] for _ in range(draws))
        return torch.stack([_errors(layers, x, y) for layers in networks])

    return run


def _in_chunks(count, means, x, draws):
    """Calls count(k) on chunks of draws whose weights and activations fit the cache, or a GPU."""
    values, room = sum(w.numel() + len(x) * len(w) for w, _ in means), 2 ** (22 if x.is_cpu else 28)
    chunk = max(k for k in range(1, draws + 1) if draws % k == 0 and (k == 1 or k * values <= room))
    return lambda: [count(chunk) for _ in range(draws // chunk)]


def vmap_counts(means, std, x, y, draws, transform=lambda f: f):
    def count(k):
        layers = [
            tuple(m + std * torch.randn(k, *m.shape, device=x.device) for m in pair)
            for pair in means
        ]
        return torch.vmap(_errors, (0, None, None))(layers, x, y)

    run = _in_chunks(transform(count), means, x, draws)
    return lambda: torch.cat(run())


def compiled_counts(*arguments):
    return vmap_counts(*arguments, transform=torch.compile)


def jax_counts(means, std, x, y, draws):
    jax = pytest.importorskip("jax")
    jnp = jax.numpy
    layers = [(jnp.asarray(w.cpu().numpy()), jnp.asarray(b.cpu().numpy())) for w, b in means]
    arrays = layers, jnp.asarray(x.cpu().numpy()), jnp.asarray(y.int().cpu().numpy())

    def errors(key, layers, h, labels):
        for i, (w, b) in enumerate(layers):
            e = std * jax.random.normal(jax.random.fold_in(key, i), (w.shape[0], w.shape[1] + 1))
            h = (jax.nn.relu(h) if i else h) @ (w + e[:, 1:]).T + (b + e[:, 0])
        return (h.argmax(1) != labels).sum()

    batched = jax.jit(jax.vmap(errors, (0, None, None, None)))
    keys = iter(range(2**31))
    run = _in_chunks(
        lambda k: batched(jax.random.split(jax.random.key(next(keys)), k), *arrays), means, x, draws
    )
    return lambda: torch.from_dlpack(jnp.concatenate(run()))


COUNTERS = {"loop": loop_counts, "vmap": vmap_counts, "compile": compiled_counts, "jax": jax_counts}


def bound_steps(model, x, y, steps, batch, transform):
    """Fused Adam on the quadratic bound of the cross-entropy, with a network for each row."""
    centers = [tensor for pair in layer_means(model) for tensor in pair]
    moves, ratios = ([torch.zeros_like(c, requires_grad=True) for c in centers] for _ in range(2))
    scales = torch.full((len(centers) // 2,), -4.0, requires_grad=True)
    optimizer = torch.optim.Adam([*moves, *ratios, scales], 1e-3, fused=True)

    @transform
    def objective(h, labels):
        kl = sum(
            (a**2 + (2 * r).expm1() - 2 * r).sum() / 2 for a, r in zip(moves, ratios, strict=True)
        )
        for i, scale in enumerate(scales.exp()):
            pair = (2 * i, 2 * i + 1)
            h = h.relu() if i else h
            center = F.linear(h, *(centers[j] + scale * moves[j] for j in pair))
            spread = F.linear(h**2, *((scale * ratios[j].exp()) ** 2 for j in pair)).sqrt()
            h = center + spread * torch.randn_like(center)
        half = (kl + 10) / (2 * len(x))
        return ((F.cross_entropy(h, labels) + half).sqrt() + half.sqrt()) ** 2

    def run():
        for _ in range(steps * batch // len(x)):
            for index in torch.randperm(len(x), device=x.device).split(batch):
                optimizer.zero_grad()
                objective(x[index], y[index]).backward()
                optimizer.step()

    return run
