"""Real process groups on loopback, whose workers serve one test after another.

FASTBDL_TEST_DEVICE=cuda puts the tests' tensors on GPUs, which gloo ranks may share. With
FASTBDL_TEST_BACKEND=nccl as well, each rank has a GPU to itself, so there may be only one rank.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from pickle import dumps, loads
from typing import NamedTuple

import torch
import torch.distributed as dist

DEVICE = os.environ.get("FASTBDL_TEST_DEVICE", "cpu")
BACKEND = os.environ.get("FASTBDL_TEST_BACKEND", "gloo")
MOST_RANKS = torch.cuda.device_count() if BACKEND == "nccl" else 8
SIZES = sorted({min(size, MOST_RANKS) for size in (2, 3)})

# Polls of a second each, so that time for which the tests are suspended does not count.
_PATIENCE = 300

# These take seconds to import. The server does it once and forks the workers, which CUDA forbids.
_CONTEXT = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
_CONTEXT.set_forkserver_preload(
    ["pytest", "fastbdl", "torch._dynamo", "torch.distributed.checkpoint"]
)


class Raised(NamedTuple):
    """An exception in a worker: the names of its classes, its text with notes, its traceback."""

    kinds: tuple[str, ...]
    message: str
    trace: str


class Died(NamedTuple):
    exit_code: int


def _serve(pipe, rank, size, store):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    device = torch.device(DEVICE)
    if device.type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    timeout = timedelta(minutes=30)
    dist.init_process_group(BACKEND, f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        task = pipe.recv_bytes()
        try:
            function, args, kwargs = loads(task)
            torch.manual_seed(0)
            reply = dumps(function(dist.group.WORLD, device, *args, **kwargs))
        except BaseException as error:  # pytest's own failures are no Exceptions.
            kinds = tuple(kind.__name__ for kind in type(error).__mro__)
            message = "\n".join([str(error), *getattr(error, "__notes__", [])])
            reply = dumps(Raised(kinds, message, traceback.format_exc()))
        pipe.send_bytes(reply)


class Pool:
    """`size` ranks. Each calls `function(group, device, ...)`, a function at a module's top level.

    Before each call, every rank seeds torch with 0.
    """

    def __init__(self, size):
        self.size, self._workers = size, {}

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        store = Path(self._folder.name) / "store"
        for rank in range(self.size):
            ours, theirs = _CONTEXT.Pipe()
            worker = _CONTEXT.Process(
                target=_serve, args=(theirs, rank, self.size, store), daemon=True
            )
            worker.start()
            theirs.close()
            self._workers[ours] = worker

    def close(self):
        for pipe, worker in self._workers.items():
            worker.kill()
            worker.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = {}

    def _replies(self, function, args, kwargs):
        """(rank, outcome), as they come."""
        if not self._workers:
            self._start()
        pipes = list(self._workers)
        for pipe in pipes:
            pipe.send_bytes(dumps((function, args, kwargs)))
        waiting = set(pipes)
        for _ in range(_PATIENCE):
            for pipe in wait(waiting, 1):
                waiting.remove(pipe)
                try:
                    outcome = loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self._workers[pipe].join()
                    outcome = Died(self._workers[pipe].exitcode)
                yield pipes.index(pipe), outcome
            if not waiting:
                return
        self.close()
        raise TimeoutError(f"ranks {sorted(map(pipes.index, waiting))} hang")

    def outcomes(self, function, *args, **kwargs):
        """For each rank: its result, `Raised` or `Died`. After a death, the pool starts anew."""
        replies = dict(self._replies(function, args, kwargs))
        if any(isinstance(outcome, Died) for outcome in replies.values()):
            self.close()
        return [replies[rank] for rank in range(self.size)]

    def run(self, function, *args, **kwargs):
        """Each rank's result. The first rank to raise or die fails the test."""
        results = [None] * self.size
        for rank, outcome in self._replies(function, args, kwargs):
            if isinstance(outcome, Raised | Died):
                self.close()
                raise AssertionError(f"rank {rank}: {getattr(outcome, 'trace', outcome)}")
            results[rank] = outcome
        return results

    def errors(self, function, *args, **kwargs):
        """Each rank's `Raised`. Every rank must raise."""
        outcomes = self.outcomes(function, *args, **kwargs)
        assert all(isinstance(outcome, Raised) for outcome in outcomes), outcomes
        return outcomes
