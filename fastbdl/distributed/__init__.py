"""Work that is split over the ranks of a `torch.distributed` process group."""

from fastbdl.distributed.errors import RankError
from fastbdl.distributed.ranks import Ranks

__all__ = ["RankError", "Ranks"]
