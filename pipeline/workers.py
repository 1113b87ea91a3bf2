"""Simulators in worker processes, and a queue of episodes to share out among them.

A *slot* runs one episode at a time, in an environment of its own. A process holds one slot or, for a cheap world, many.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any

from envs import Benchmark, Env
from pipeline.errors import UserError
from pipeline.jobs import Job, Task

MAX_PROCESSES = 4  # by default. A LIBERO process takes over 2 GB, so one per core would swamp a laptop.


class Workers:
    """Use as: for each slot that `assign` yields, `call` it; then read what is `ready`; repeat while `busy`."""

    def __init__(self, bench: Benchmark, jobs: Sequence[Job], processes: int | None) -> None:
        self.bench = bench
        self.queues: dict[Task, deque[Job]] = {}
        for job in jobs:
            self.queues.setdefault(job.task, deque()).append(job)
        self.jobs: dict[int, Job] = {}  # each slot's latest job
        self.calls: dict[int, Future] = {}  # what each slot is doing now
        # Pools of one process each, so that all calls of an episode reach the process that holds its scene.
        # Spawned, because OpenGL and CUDA do not survive a fork.
        processes = min(processes or min(os.cpu_count() or 1, MAX_PROCESSES), len(jobs))
        spawn = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, spawn, _start_worker) for _ in range(processes)]

    @property
    def busy(self) -> bool:
        return bool(self.calls) or any(self.queues.values())

    def assign(self) -> Iterator[tuple[int, Job]]:
        """Give a new job to each slot that has no call running."""
        for slot in range(len(self.pools) * self.bench.envs_per_worker):
            if slot in self.calls or not any(self.queues.values()):
                continue
            # Building a scene takes seconds, so stay on a task. When it runs out, go where most is left per slot.
            task = self.jobs[slot].task if slot in self.jobs else None
            if task is None or not self.queues[task]:
                crowd = Counter(job.task for job in self.jobs.values())
                task = max(self.queues, key=lambda other: len(self.queues[other]) / (1 + crowd[other]))
            self.jobs[slot] = self.queues[task].popleft()
            yield slot, self.jobs[slot]

    def call(self, slot: int, function: Callable[..., Any], *arguments: Any) -> None:
        """Start `function(env, *arguments)` in the slot's process, with the environment of its job's task."""
        pool, task = self.pools[slot % len(self.pools)], self.jobs[slot].task
        self.calls[slot] = pool.submit(_run, self.bench, slot, task, function, *arguments)

    def ready(self) -> Iterator[tuple[int, Any]]:
        """Wait until some call has ended, and yield the result of each one that has."""
        wait(self.calls.values(), return_when=FIRST_COMPLETED)
        for slot in [slot for slot, call in self.calls.items() if call.done()]:
            try:
                result = self.calls.pop(slot).result()
            except UserError:
                raise
            except Exception as error:  # an exception in the worker, or its death
                job = self.jobs[slot]
                raise UserError(
                    f"the simulator crashed in episode {job.episode} of {job.task.name} ({type(error).__name__}: "
                    f"{error}). That episode is not counted, and the finished ones are kept. To continue, run the "
                    "same command again."
                ) from error
            yield slot, result

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self.pools:
            pool.shutdown(cancel_futures=True)


# What follows runs in the workers.

_envs: dict[int, Env] = {}  # by slot


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    os.environ.setdefault("LP_NUM_THREADS", "0")  # the workers fill the cores; software rendering needs no more threads
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # EGL prints tracebacks if closing is left to the interpreter's exit.
    multiprocessing.util.Finalize(None, _close, exitpriority=0)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _close() -> None:
    while _envs:
        _envs.popitem()[1].close()


def _run(bench: Benchmark, slot: int, task: Task, function: Callable[..., Any], *arguments: Any) -> Any:
    if slot in _envs and _envs[slot].task != task:
        _envs.pop(slot).close()
    if slot not in _envs:
        _envs[slot] = bench.env(task)
    return function(_envs[slot], *arguments)
