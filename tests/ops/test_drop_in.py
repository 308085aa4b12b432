"""The kernel ops under autograd, torch.func, torch.compile and autocast, and on any layout."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from fastbdl import ops
from tests.ops import clouds, truth

CALLS = {
    "distances": lambda x, s: ops.squared_distances(x),
    "distances-xy": lambda x, s: ops.squared_distances(x, s[1:]),
    "kernel": lambda x, s: ops.rbf_kernel(x, lengthscale=2.0),
    "kernel-median-xy": lambda x, s: ops.rbf_kernel(x, s[1:]),
    "repulsion": lambda x, s: ops.rbf_kernel_and_grad(x)[1],
    "direction": lambda x, s: ops.svgd_direction(x, s),
    "discrepancy": lambda x, s: ops.kernel_stein_discrepancy(x, s, lengthscale=2.0),
    "median": lambda x, s: ops.median_lengthscale(x) * x[0],
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def leaves(*shapes, dtype=torch.float32):
    return [(torch.rand(shape, dtype=dtype) + 0.5).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, scale: ops.squared_distances(x),
        lambda x, y, scale: ops.squared_distances(x, y[1:]),
        lambda x, y, scale: ops.rbf_kernel(x, lengthscale=0.8),
        lambda x, y, scale: ops.rbf_kernel(x, x, lengthscale=scale),
        lambda x, y, scale: ops.rbf_kernel(x, y[1:], lengthscale=scale),
        lambda x, y, scale: ops.rbf_kernel_and_grad(x, lengthscale=scale),
        lambda x, y, scale: ops.svgd_direction(x, y, lengthscale=scale, kernel="imq"),
        lambda x, y, scale: ops.kernel_stein_discrepancy(x, y, lengthscale=scale, kernel="rbf"),
    ],
)
def test_first_and_second_derivatives(function):
    inputs = leaves((4, 2), (4, 2), (), dtype=torch.float64)
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def assert_gradients(x, y, lengthscale, grad):
    inputs = [x.requires_grad_()] + ([] if y is None else [y.requires_grad_()])
    squared = truth.distances(x, y)
    if lengthscale is None:
        matrix, weights = ops.squared_distances(x, y), 2 * truth.wide(grad)
    else:
        matrix = ops.rbf_kernel(x, y, lengthscale=lengthscale)
        weights = -truth.wide(grad) * truth.kernel_and_slope(squared, lengthscale, "rbf")[1]
    sides = [(weights, squared, x, y), (weights.T, squared.T, y, x)]
    sides = [(weights + weights.T, squared, x, x)] if y is None else sides
    for result, (w, far, own, other) in zip(
        torch.autograd.grad(matrix, inputs, grad), sides, strict=True
    ):
        error = (truth.wide(result) - truth.weighted_differences(w, own, other)).norm(dim=1)
        size = (w.abs() * far.sqrt()).sum(1) + 1e-3 / (lengthscale or 1)
        assert (error <= 1e-4 * size).all()


@pytest.mark.parametrize("cloud", [clouds.clusters, clouds.twins, clouds.duplicates])
@pytest.mark.parametrize(("n", "d"), [(40, 2), (21, 70)])
def test_gradients_on_hard_clouds(device, cloud, n, d):
    x = cloud(n, d).to(device)
    assert_gradients(x.clone(), None, 0.7, torch.randn(n, n, device=device))
    assert_gradients(x[:9].clone(), x[5:].clone(), None, torch.randn(9, n - 5, device=device))


@pytest.mark.parametrize("lengthscale", [None, 0.7, 1e4])
@pytest.mark.parametrize("d", [3, 37])
def test_gradients_over_several_tiles_and_any_strides(fast_device, lengthscale, d):
    x, y = clouds.twins(560, d).to(fast_device).split([290, 270])
    base = torch.randn(580, 580, device=fast_device)
    for grad in (base, base.T, base[::2, ::2], base[0].expand(580, 580)):
        assert_gradients(x.clone(), None, lengthscale, grad[:290, :290])
    assert_gradients(x.clone(), y.clone(), lengthscale, base[0, 0].expand(290, 270))


def test_autograd_svgd_agrees_with_the_fused_direction():
    x, score = torch.randn(2, 30, 5)
    matrix = ops.rbf_kernel(x.requires_grad_(), x.detach())
    (pull,) = torch.autograd.grad(matrix.sum(), x)
    torch.testing.assert_close((matrix @ score - pull) / 30, ops.svgd_direction(x, score))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("pair_matrix", lambda x, y, s: (x, None, None)),
        ("pair_matrix", lambda x, y, s: (x, y[1:], s)),
        ("pair_gradient", lambda x, y, s: (x, None, s, (x @ x.T).mul(-1).exp(), x @ y.T)),
        ("median_rbf_kernel", lambda x, y, s: (x, None)),
        ("median_lengthscale", lambda x, y, s: (x.detach(),)),
        ("svgd_direction", lambda x, y, s: (x, y, None, "rbf")),
        ("kernel_stein_discrepancy", lambda x, y, s: (x, y, s, "imq")),
    ],
)
def test_opcheck(name, arguments):
    args = [
        arg.detach().requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg
        for arg in arguments(*leaves((5, 3), (5, 3), ()))
    ]
    report = torch.library.opcheck(getattr(torch.ops.fastbdl, name).default, args)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_as_one_graph(backend):
    def step(x, score, lengthscale, out):
        ops.svgd_direction(x.detach(), score.detach(), lengthscale=lengthscale, out=out)
        return sum(call(x, score).square().sum() for call in CALLS.values())

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for n, lengthscale in [(6, 1.0), (9, 0.7)]:
        inputs, results = leaves((n, 3), (n, 3)), []
        for function in (step, compiled):
            out = torch.empty(n, 3)
            loss = function(*inputs, lengthscale, out)
            results.append((loss, out, torch.autograd.grad(loss, inputs)))
        torch.testing.assert_close(*results)


@every_call
def test_vmap_and_grad(call):
    x, score = torch.randn(6, 3, 4), torch.randn(6, 4)
    batched = torch.vmap(call, in_dims=(1, None))
    expected = torch.stack([call(x[:, i], score) for i in range(3)])
    torch.testing.assert_close(batched(x, score), expected)

    def loss(x):
        return call(x, score).square().sum()

    gradients = torch.vmap(torch.func.grad(loss), in_dims=1, out_dims=1)(x)
    x.requires_grad_()
    (expected,) = torch.autograd.grad(sum(loss(x[:, i]) for i in range(3)), x)
    torch.testing.assert_close(gradients, expected)
    torch.testing.assert_close(
        torch.autograd.grad(batched(x, score).square().sum(), x)[0], expected
    )


def test_compile_of_func_transforms():
    def loss(x):
        return ops.rbf_kernel(x, lengthscale=1.3).sum() + ops.svgd_direction(x, -x).square().sum()

    gradients, x = torch.vmap(torch.func.grad(loss)), torch.randn(2, 5, 3)
    compiled = torch.compile(gradients, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), gradients(x))


def test_an_annealed_lengthscale_does_not_recompile():
    x = torch.randn(5, 3)

    def step(lengthscale):
        return ops.svgd_direction(x, -x, lengthscale=lengthscale)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for lengthscale in torch.linspace(2, 1, 11).tolist():
        torch.testing.assert_close(compiled(lengthscale), step(lengthscale))


@every_call
def test_other_ways_to_a_gradient(call):
    x, score = leaves((5, 3), (5, 3))
    result = call(x, score)
    (expected,) = torch.autograd.grad(result.sum(), x)
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(torch.autograd.grad(call(x, score).sum(), x)[0], expected)
    pullback = torch.func.vjp(call, x.detach(), score.detach())[1]
    torch.testing.assert_close(pullback(torch.ones_like(result))[0], expected)
    # The derivative of sgn is a tensor of zeros that has no memory.
    assert not torch.autograd.grad(call(x, score).sgn().sum(), x)[0].any()


@pytest.mark.parametrize("scale", [1e-13, 1e13])
@pytest.mark.parametrize(
    "call", [ops.svgd_direction, ops.kernel_stein_discrepancy, CALLS["repulsion"]]
)
def test_gradients_at_extreme_scales(call, scale):
    x, score = clouds.gaussian(20, 30), clouds.gaussian(20, 30)
    gradients = []
    for unit in (1, scale):
        particles = (x * unit).requires_grad_()
        result = call(particles, score / unit)
        (gradient,) = torch.autograd.grad(result, particles, result.detach() * unit)
        gradients.append(gradient.double() * unit**2)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4 * gradients[0].abs().max())


def test_vmap_over_lengthscales():
    x, scales = torch.randn(5, 2), torch.tensor([0.5, 2.0])
    result = torch.vmap(lambda scale: ops.rbf_kernel(x, lengthscale=scale))(scales)
    torch.testing.assert_close(result[1], ops.rbf_kernel(x, lengthscale=2))


def test_forward_mode_raises_instead_of_dropping_the_tangent():
    x = torch.randn(4, 2)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ops.squared_distances(forward_ad.make_dual(x, x))


@every_call
def test_autocast_and_matmul_precision_change_nothing(fast_device, call):
    x, score = clouds.offset(20, 70).to(fast_device), clouds.gaussian(20, 70).to(fast_device)
    expected, before = call(x, score), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(fast_device.type, torch.bfloat16):
            assert torch.equal(call(x, score), expected)
    finally:
        torch.set_float32_matmul_precision(before)


def test_autocast_may_mix_types():
    x, y = torch.randn(4, 3), torch.randn(5, 3).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ops.squared_distances(y, x), ops.squared_distances(y.float(), x))


@pytest.mark.parametrize("name", list(CALLS)[:-1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(name, dtype):
    x, score = torch.randn(2, 11, 7).to(dtype)
    result = CALLS[name](x, score)
    assert result.dtype == dtype
    assert torch.equal(result, CALLS[name](x.float(), score.float()).to(dtype))


@every_call
def test_any_layout_gives_the_same_bits_and_is_left_alone(call):
    base = torch.randn(30, 30)
    kept = base.clone()
    negated = torch.complex(base, base).conj().imag
    for x in (base.T[:9, :7], base[:18:2, 3:24:3], negated[:9, :7]):
        score = base[0, :7].expand(9, 7)
        assert torch.equal(call(x, score), call(x.clone().contiguous(), score.contiguous()))
    assert torch.equal(base, kept)


@every_call
def test_meta_tensors_give_shapes(call):
    x = torch.randn(5, 3)
    assert call(x.to("meta"), x.to("meta")).shape == call(x, x).shape


def test_an_empty_set_gives_an_empty_matrix():
    (x,) = leaves((3, 2))
    matrix = ops.rbf_kernel(x, torch.empty(0, 2))
    assert matrix.shape == (3, 0)
    assert not torch.autograd.grad(matrix.sum(), x)[0].any()


@pytest.mark.parametrize("d", [2, 20, 70])
def test_out_is_filled_in_any_layout(device, d):
    x, score = torch.randn(2, 9, d, device=device)
    expected = ops.svgd_direction(x, score)
    side_by_side = torch.cat([x, torch.full_like(x, torch.nan)], dim=1)
    for out in (torch.full_like(x, torch.nan), side_by_side[:, d:]):
        version = out._version
        assert ops.svgd_direction(side_by_side[:, :d], score, out=out) is out
        assert torch.equal(out, expected)
        assert out._version > version
