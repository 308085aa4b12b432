"""On a pretended accelerator, with a group that takes only its tensors, as NCCL does."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from fastbdl import distributed, ops
from fastbdl.distributed import Ranks
from tests.distributed.runs import own
from tests.distributed.test_direction import small_limits
from tests.gpu.pretend import DEVICE, Accelerator


def _on_the_device(group, device):
    accelerator, start, randint = Accelerator(), Ranks.__init__, torch.randint

    def start_as_nccl(self, group):
        start(self, group)
        self._direct, self._home = set(), DEVICE

    def strict(collective):
        def call(*args, **options):
            assert all(accelerator.holds(arg) for arg in args if torch.is_tensor(arg))
            collective(*args, **options)

        return call

    def draw(*args, generator, **options):  # The pretence has no generators of its own.
        return randint(*args, **options)

    def check(n, d):
        x, score = torch.randn(2, n, d, generator=torch.Generator().manual_seed(0))
        expected = ops.svgd_direction(x, score)
        with accelerator:
            result = distributed.svgd_direction(*(own(group, t).to(DEVICE) for t in (x, score)))
            assert accelerator.holds(result)
            whole = Ranks(group).gather(result.cpu())
            assert not accelerator.holds(whole)
            assert Ranks(group).collect(n) in ([n] * group.size(), [])
        assert (whole - expected).norm() <= 1e-5 * expected.norm()

    collectives = {
        name: strict(getattr(dist, name)) for name in ("all_to_all_single", "all_reduce")
    }
    with (
        patch.object(Ranks, "__init__", start_as_nccl),
        patch.object(torch, "randint", draw),
        patch.multiple(dist, **collectives),
    ):
        check(20, 3)
        with patch.object(distributed.stein, "_GATHERED_ON_GPU", (0, 0)):
            check(200, 3)
        with small_limits():
            check(200, 3)
            check(9, 400)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests can use the real thing")
def test_no_host_tensor_reaches_a_collective_or_a_kernel(largest):
    largest.run(_on_the_device)
