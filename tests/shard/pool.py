"""Real ranks on loopback, started once, that run the body of each test."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

WORLD = 4
TIMEOUT = 60

# Each rank is a fork of one process that has paid for the imports.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.shard.preload"])
_groups = {}


def group_of(size):
    """The group of the first `size` ranks."""
    return _groups[size]


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(f"{folder}/store", size), timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    for count in range(1, size):
        _groups[count] = dist.new_group(list(range(count)), timeout=timeout)
    _groups[size] = dist.group.WORLD
    while True:
        module, name, count, args, kwargs = pipe.recv()
        environment = dict(os.environ)
        try:
            body = inspect.unwrap(getattr(importlib.import_module(module), name))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*runs (unfused|as a plain loop)")
                pipe.send((True, body(_groups[count], *args, **kwargs)))
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            own = traceback.format_list([f for f in frames if "site-packages" not in f.filename])
            pipe.send((False, "".join(["\n", *own, *traceback.format_exception_only(error)])))
        os.environ.clear()
        os.environ.update(environment)


class Pool:
    def __init__(self, size=WORLD):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = rank, size, self._folder.name, theirs
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, body, size, *args, **kwargs):
        """What `body(group, ...)` returns on each of the first `size` ranks; None if one dies."""
        for pipe in self._pipes[:size]:
            pipe.send((body.__module__, body.__name__, size, args, kwargs))
        waiting, results, failures = dict(enumerate(self._pipes[:size])), [None] * size, []
        deadline = time.monotonic() + 3 * TIMEOUT
        while waiting and time.monotonic() < deadline:
            ready = multiprocessing.connection.wait(waiting.values(), 0.5)
            for rank in [rank for rank, pipe in waiting.items() if pipe in ready]:
                try:
                    is_ok, results[rank] = waiting.pop(rank).recv()
                except EOFError:
                    self._processes[rank].join()
                    code = self._processes[rank].exitcode
                    is_ok, results[rank] = code == -9, None if code == -9 else f"exit {code}"
                if not is_ok:
                    is_new = not any(results[rank] in failure for failure in failures)
                    failures.append(f"Rank {rank}: {results[rank] if is_new else 'the same'}")
                    deadline = min(deadline, time.monotonic() + 1)
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        assert not waiting, f"ranks {list(waiting)} hang"
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


_shared = []


def run(body, size, *args, **kwargs):
    """On the shared pool, which is started anew after a failure."""
    if not _shared:
        _shared.append(Pool())
    try:
        return _shared[0].run(body, size, *args, **kwargs)
    except BaseException:
        _shared.pop().close()
        raise


def on_ranks(*sizes):
    """Make a test of a function whose first argument is a process group of each of these sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            for size in sizes:
                run(body, size, **kwargs)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return test

    return decorate


@atexit.register
def _close():
    while _shared:
        _shared.pop().close()


def quick_only(cases, *quick):
    """Parameters of a test, of which `make test` takes only these."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def like_nccl(group):
    """The same ranks on a back end that is not called gloo, so that it is used as NCCL would be."""
    key = "like nccl", group.size()
    if "device" not in dist.Backend.backend_list:
        dist.Backend.register_backend("device", dist.ProcessGroupGloo, devices=["cpu"])
    if key not in _groups:
        assert group is dist.group.WORLD, "all ranks must make a group"
        _groups[key] = dist.new_group(backend="device", timeout=timedelta(seconds=TIMEOUT))
    return _groups[key]
