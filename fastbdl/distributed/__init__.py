"""Work that is split over the ranks of a `torch.distributed` process group."""

from fastbdl.distributed.errors import RankError
from fastbdl.distributed.ranks import Ranks
from fastbdl.distributed.stein import svgd_direction

__all__ = ["RankError", "Ranks", "svgd_direction"]
