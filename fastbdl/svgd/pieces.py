"""Takes a run's state apart by particle, so that other ranks can put it together in other shards.

A value with an entry for each particle becomes pieces, each for a range of particles. As in a
`FlatModel`, a single entry may stand for all the particles of its piece.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fastbdl.distributed.shards import Shards
from fastbdl.models.attributes import fingerprint
from fastbdl.models.flat import FlatModel
from fastbdl.models.storage import digest

State = dict[str, Any]
# The first particle, the one after the last, and a tensor or a list of their entries.
Piece = tuple[int, int, Any]
Pieces = dict[str, list[Piece]]

_MOST_BYTES = 2**26  # of a piece, which is read whole however few of its particles are wanted


def _by_particle(change: Callable[[str, Any], Any], state: State) -> State:
    """The state, with change(name, value) for each value that has an entry for each particle."""
    names = (f"optimizer {position}" for position in range(2**31))

    def in_optimizer(leaf: Any) -> Any:
        return change(next(names), leaf) if isinstance(leaf, Tensor) and leaf.ndim == 2 else leaf

    changed = {"x": change("x", state["x"])}
    changed["optimizer"] = tree_map(in_optimizer, state.get("optimizer"))
    if model := state.get("model"):
        tensors = {name: change(f"state {name}", held) for name, held in model["state"].items()}
        lists = {name: change(name, model[name]) for name in ("classes", "attributes")}
        changed["model"] = model | lists | {"state": tensors}
    return state | changed


def common_values(model: FlatModel, shards: Shards) -> list[str]:
    """The names of the model's values that are the same for every particle on every rank."""
    buffers = set(map(id, model.changing_state()))
    hashes = {
        f"state {name}": digest(held)
        for name, held in model.state.items()
        if len(held) == 1 and id(held) not in buffers
    }
    if len(model.layouts) == 1:
        hashes |= dict.fromkeys(["classes", "attributes"], digest(fingerprint(model.layout.module)))
    views = shards.ranks.gather_objects(hashes)
    views = [view for view, count in zip(views, shards.counts, strict=True) if count]
    return [name for name in views[0] if all(view.get(name) == views[0][name] for view in views)]


def take_apart(state: State, shards: Shards) -> tuple[State, Pieces]:
    """The state without particles, and this rank's pieces. "common" may hold `common_values`."""
    pieces: Pieces = {}
    own = shards.own

    def take(name: str, value: Any) -> Any:
        if name in state.get("common", ()):
            pieces[name] = [(0, shards.total, value)] if 0 in own else []
        elif not own:
            pieces[name] = []
        elif len(value) == 1 or isinstance(value, list):
            pieces[name] = [(own.start, own.stop, value)]
        else:
            step = max(1, _MOST_BYTES // max(1, value[0].nbytes))
            parts = zip(own[::step], value.split(step), strict=True)
            pieces[name] = [(start, start + len(part), part) for start, part in parts]
        return value[:0] if isinstance(value, list) else value[:0].to("cpu", copy=True)

    return _by_particle(take, state), pieces


def merge(all_pieces: list[Pieces]) -> Pieces:
    """The pieces of all ranks."""
    return {
        name: [p for pieces in all_pieces for p in pieces.get(name, ())] for name in all_pieces[0]
    }


def put_together(
    rest: State, pieces: Pieces, own: range, fetch: Callable[[Any], Any] = lambda value: value
) -> State:
    """The state of the particles in `own`. `fetch` gives a piece's entries."""

    def build(name: str, empty: Any) -> Any:
        parts = [empty]
        for start, stop, stored in pieces[name]:
            wanted = range(max(start, own.start) - start, min(stop, own.stop) - start)
            if not wanted:
                continue
            value = fetch(stored)
            if len(value) > 1:
                parts.append(value[wanted.start : wanted.stop])
            elif len(pieces[name]) == 1:
                return value
            else:
                parts += [value] * len(wanted)
        return torch.cat(parts) if isinstance(empty, Tensor) else [e for p in parts for e in p]

    state = _by_particle(build, rest)
    if "model" in state:
        state["model"] = state["model"] | {"particles": len(own)} if own else None
    return state


def cut(state: State, own: range) -> State:
    """The state of some particles, from that of all."""
    pieces: Pieces = {}

    def take(name: str, value: Any) -> Any:
        pieces[name] = [(0, len(state["x"]), value)]
        return value[:0]

    rest = _by_particle(take, state)
    rest["common"] = [name for name, [(_, count, value)] in pieces.items() if len(value) < count]
    return put_together(rest, pieces, own)
