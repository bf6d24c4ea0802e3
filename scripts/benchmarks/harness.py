"""Timing, memory and tables for the benchmarks."""

import ctypes
import gc
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil


def race(*contenders: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> list[float]:
    """Return each contender's median seconds. They take turns, after one run each to warm up."""
    for contender in contenders if warm_up else ():
        contender()
    rounds = [[_seconds(contender) for contender in contenders] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def added_bytes(job: Callable[[], object]) -> int:
    """Return how far the process's memory rose during `job`. Mapped files do not count."""
    process = psutil.Process()

    def used() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # Or the job would reuse freed memory unseen.
    samples = [used()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(used())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        job()
    finally:
        done.set()
        watcher.join()
    return max(samples) - samples[0]


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Return the result of a call in a fresh interpreter, which holds no memory from earlier jobs."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def data_file(folder: Path | None, name: str) -> Path:
    """Return the path of a real data set, or stop the section with the reason."""
    if folder is None or not (folder / name).exists():
        raise FileNotFoundError(f"it needs {name} in the folder given by --data")
    return folder / name


def _seconds(job: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    job()
    return time.perf_counter() - start
