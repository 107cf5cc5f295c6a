"""ts.save and ts.load beside torch.save and torch.load: time, extra memory, and scaling."""

import gc
import itertools
import os
import shutil
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import torch

import truestep as ts
from truestep.checkpoint.storage.memory import bytes_of
from truestep.checkpoint.storage.threads import run_all
from truestep.cli.measure import interleave, workload

ROUNDS = int(os.environ.get("ROUNDS", 11))
CAN_EVICT = hasattr(os, "posix_fadvise")


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def torch_save(path, run):
    with open(path, "wb") as file:
        torch.save({key: thing.state_dict() for key, thing in run.items()}, file)
        file.flush()
        os.fsync(file.fileno())


def torch_load(path, run):
    content = torch.load(path, weights_only=True)
    for key, thing in run.items():
        thing.load_state_dict(content[key])


def evict(path):
    for name in path.iterdir() if path.is_dir() else [path]:
        with open(name, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bare_reads(path):
    """The seconds that the disk needs for a file, in each round. They vary more than the loads."""
    buffer, times = bytearray(4 << 20), []
    for _ in range(ROUNDS):
        evict(path)
        start = time.perf_counter()
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        times.append(time.perf_counter() - start)
    return times


def two_bare_passes(folder, scratch):
    """The least work for a load that keeps no copy, and sees every byte before it writes any.

    It has a load's threads, and neither checksums nor a plan. `scratch` stands for the tensors.
    """
    (path,) = folder.glob("*.safetensors")
    starts, size = range(0, path.stat().st_size, 16 << 20), 1 << 20

    def look(start):
        buffer = bytearray(size)
        for offset in range(start, start + starts.step, size):
            os.preadv(file.fileno(), [buffer], offset)

    def fill(start):
        os.preadv(file.fileno(), [scratch[start : start + starts.step]], start)

    with open(path, "rb") as file:
        run_all(look, starts)
        run_all(fill, starts)


def extra_memory(call):
    """The most that the resident set grows during a call, sampled every millisecond."""
    process, done = psutil.Process(), threading.Event()
    peak = before = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    call()
    done.set()
    watcher.join()
    return peak - before


def against_torch(root, names=("large", "many")):
    print("| workload | | truestep (s) | torch (s) | ratio | extra memory, in largest tensors |")
    print("|---|---|---|---|---|---|")
    for name in names:
        run = trained(workload(name))
        largest = max(p.nbytes for p in run["model"].parameters())
        ours, theirs = root / name, root / f"{name}.pt"
        paths = {"truestep": ours, "torch": theirs}
        for task, our_call, their_call, is_cold in [
            ("save", ts.save, torch_save, False),
            ("load, from the page cache", ts.load, torch_load, False),
            *([("load, from the disk", ts.load, torch_load, True)] if CAN_EVICT else []),
        ]:

            def prepare(contender, paths=paths, is_cold=is_cold):
                # A full collection takes as long as a load of small tensors. Left to itself it
                # falls on the same contender in every round, whoever made the garbage.
                gc.collect()
                if is_cold:
                    evict(paths.get(contender, paths["truestep"]))

            calls = {
                "truestep": partial(our_call, ours, run),
                "torch": partial(their_call, theirs, run),
            }
            extra = [extra_memory(call) / largest for call in calls.values()]
            if name == "large" and task != "save" and hasattr(os, "preadv"):
                size = sum(path.stat().st_size for path in ours.iterdir())
                scratch = bytes_of(torch.ones(size, dtype=torch.uint8))
                calls["floor"] = partial(two_bare_passes, ours, scratch)
            times = interleave(calls, ROUNDS, warm_up=0, before=prepare)
            memory = f"{extra[0]:.2f} (torch: {extra[1]:.2f})" if name == "large" else ""
            print(
                f"| {name} | {task} | {times['truestep']:.3f} | {times['torch']:.3f} "
                f"| {times['truestep'] / times['torch']:.2f} | {memory} |"
            )
            if floor := times.get("floor"):
                ratio = floor / times["torch"]
                print(f"| {name} | two bare passes, the floor | {floor:.3f} | | {ratio:.2f} | |")
        if CAN_EVICT and name == "large":
            reads = bare_reads(theirs)
            spread = f"{min(reads):.3f} to {max(reads):.3f}"
            print(f"| {name} | a bare read of torch's file from the disk | | {spread} | | |")
        start = time.perf_counter()
        pending = ts.save(ours, run, background=True)
        held = time.perf_counter() - start
        pending.wait()
        print(f"| {name} | background save holds training for | {held:.3f} | | | |")
        shutil.rmtree(ours)
        theirs.unlink()


def scaling(root):
    print("\n| tensors | save (us a tensor) | load (us a tensor) |")
    print("|---|---|---|")
    for count in (1_000, 10_000, 100_000):
        # AdamW keeps three tensors for each parameter.
        shapes = itertools.islice(itertools.cycle([(8, 8), (16,)]), count // 4)
        model = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
        for parameter in model:
            parameter.grad = torch.randn_like(parameter)
        run = trained(model)
        times = interleave(
            {
                "save": lambda run=run: ts.save(root / "scaling", run),
                "load": lambda run=run: ts.load(root / "scaling", run),
            },
            rounds=min(ROUNDS, 3),
            warm_up=0,
            before=lambda _: gc.collect(),
        )
        each = {task: seconds / count * 1e6 for task, seconds in times.items()}
        print(f"| {count:,} | {each['save']:.0f} | {each['load']:.0f} |")


def main():
    print("Weights and AdamW state. Both saves overwrite, and torch.save includes fsync.\n")
    # The system's temporary folder may be held in memory, where fsync costs nothing.
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder:
        against_torch(Path(folder))
        scaling(Path(folder))


if __name__ == "__main__":
    main()
