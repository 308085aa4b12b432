"""The noise: Philox's published vectors, the fixed layout, and the normals' distribution."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fastbdl.backends import sampling
from fastbdl.backends.noise import DRAW_LIMIT, INDEX_LIMIT, Noise
from fastbdl.backends.reference import sampling as reference

# From Random123's kat_vectors: counter, key, output.
PUBLISHED = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def normals(device, draws, count, noise):
    zero = torch.zeros(count, device=device)
    return sampling.sample(zero, zero + 1, draws, noise).cpu().double()


def box_muller(a, b):
    radius = math.sqrt(-2 * math.log((a % 2**31 + (b % 256 + 0.5) / 256) / 2**31))
    angle = math.pi * ((b - b // 2**31 * 2**32) // 256) / 2**24
    return [(-1) ** (a // 2**31) * radius * f(angle) for f in (math.cos, math.sin)]


@pytest.mark.parametrize(("counter", "key", "words"), PUBLISHED)
def test_philox_matches_its_published_vectors(counter, key, words):
    result = reference.philox(list(torch.tensor(counter)), key[0] + key[1] * 2**32)
    assert [int(word) for word in result] == words


# The second vector's draw is past the range.
@pytest.mark.parametrize(("counter", "key", "words"), PUBLISHED[::2])
def test_the_layout_is_fixed(device, counter, key, words):
    block, low, high, stream = counter
    noise = Noise(key[0] + key[1] * 2**32, stream, low + high * 2**32, 4 * block)
    expected = box_muller(*words[:2]) + box_muller(*words[2:])
    assert normals(device, 1, 4, noise)[0].tolist() == pytest.approx(expected, abs=2e-6)


@given(
    seed=st.integers(0, 2**64 - 1),
    stream=st.integers(0, 3),
    draw=st.sampled_from([0, 2**31 - 1, 2**32 - 2, DRAW_LIMIT - 3]),
    index=st.sampled_from([0, 1, 2, 3, 2**31 - 5, 2**33 - 7, INDEX_LIMIT - 900]),
    count=st.integers(0, 900),
)
def test_backends_agree_anywhere_in_the_table(fast_device, seed, stream, draw, index, count):
    noise, grad = Noise(seed, stream, draw, index), torch.randn(3, count)
    exact = reference.normals(grad.double(), 3, count, noise)
    torch.testing.assert_close(normals(fast_device, 3, count, noise), exact, atol=2e-6, rtol=0)
    product = sampling.noise_dot(grad.to(fast_device), noise).cpu().double()
    torch.testing.assert_close(product, (grad * exact).sum(0), atol=1e-5, rtol=0)


def test_pieces_and_threads_change_no_bit(fast_device):
    whole, threads = normals(fast_device, 9, 7001, Noise(5)), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        piece = normals(fast_device, 6, 6000, Noise(5).shift(2, 1001))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(piece, whole[2:8, 1001:])


def test_normals_follow_the_normal_law_into_the_tails(fast_device):
    z = normals(fast_device, 1000, 1000, Noise(11)).flatten()
    assert stats.kstest(z[:200_000], "norm").pvalue > 1e-3
    for power, moment, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs((z**power).mean() - moment) < 4 * math.sqrt(variance / len(z))
    for edge, tail in [(3, z > 3), (3, z < -3), (4, z > 4), (4, z < -4)]:
        assert stats.binomtest(int(tail.sum()), len(z), stats.norm.sf(edge)).pvalue > 1e-3


def test_normals_are_independent_along_every_axis(fast_device):
    z = normals(fast_device, 300, 400, Noise(1))
    pairs = [(z[:, lag:], z[:, :-lag]) for lag in (1, 2, 3, 4, 16)] + [(z[1:], z[:-1])]
    for other in (Noise(2), Noise(1 + 2**32), Noise(1, stream=1), Noise(1, first_draw=2**32)):
        pairs.append((z, normals(fast_device, 300, 400, other)))
    for a, b in pairs:
        assert abs((a * b).mean()) < 4 / math.sqrt(a.numel())
        assert abs(((a**2 - 1) * (b**2 - 1)).mean()) < 8 / math.sqrt(a.numel())


def test_the_tail_reaches_past_seven_sigma():
    zero = torch.tensor([0])
    assert reference.box_muller(zero, zero, torch.float32)[0] == pytest.approx(7.4466, abs=1e-4)
