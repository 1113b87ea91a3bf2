"""Simulators in worker processes: one environment each, and a queue of episodes to share out among them."""

import hashlib
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any, NamedTuple

from envs import Env, Task
from pipeline.errors import UserError


class Job(NamedTuple):
    task: Task
    episode: int

    def seed(self, *purpose: object) -> int:
        """A seed that depends on the task, the episode number and the purpose, and not on who runs it or when."""
        digest = hashlib.sha256(repr((self.task.name, self.episode, *purpose)).encode()).digest()
        return int.from_bytes(digest[:7])


class Workers:
    """Use as: for each worker that `assign` yields, `call` it; then read what is `ready`; repeat while `busy`."""

    def __init__(self, make_env: Callable[[Task], Env], jobs: Sequence[Job], count: int | None) -> None:
        self.make_env = make_env
        self.queues: dict[Task, deque[Job]] = {}
        for job in jobs:
            self.queues.setdefault(job.task, deque()).append(job)
        self.jobs: dict[int, Job] = {}  # each worker's latest job
        self.calls: dict[int, Future] = {}  # what each worker is doing now
        # A pool of one process per worker, so that all calls of an episode reach the process that holds its scene.
        # Spawned, because OpenGL and CUDA do not survive a fork.
        count = min(count or min(os.cpu_count() or 1, 16), len(jobs))
        spawn = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, spawn, _start_worker) for _ in range(count)]

    @property
    def busy(self) -> bool:
        return bool(self.calls) or any(self.queues.values())

    def assign(self) -> Iterator[tuple[int, Job]]:
        """Give a new job to each worker that has no call running."""
        for worker in range(len(self.pools)):
            if worker in self.calls or not any(self.queues.values()):
                continue
            # Building a scene takes seconds, so stay on a task. When it runs out, go where most is left per worker.
            task = self.jobs[worker].task if worker in self.jobs else None
            if task is None or not self.queues[task]:
                crowd = Counter(job.task for job in self.jobs.values())
                task = max(self.queues, key=lambda other: len(self.queues[other]) / (1 + crowd[other]))
            self.jobs[worker] = self.queues[task].popleft()
            yield worker, self.jobs[worker]

    def call(self, worker: int, function: Callable[..., Any], *arguments: Any) -> None:
        """Start `function(env, *arguments)` in the worker, with the environment of its job's task."""
        task = self.jobs[worker].task
        self.calls[worker] = self.pools[worker].submit(_run, self.make_env, task, function, *arguments)

    def ready(self) -> Iterator[tuple[int, Any]]:
        """Wait until some call has ended, and yield the result of each one that has."""
        wait(self.calls.values(), return_when=FIRST_COMPLETED)
        for worker in [worker for worker, call in self.calls.items() if call.done()]:
            try:
                result = self.calls.pop(worker).result()
            except UserError:
                raise
            except Exception as error:  # an exception in the worker, or its death
                job = self.jobs[worker]
                raise UserError(
                    f"the simulator crashed in episode {job.episode} of {job.task.name} ({type(error).__name__}: "
                    f"{error}). That episode is not counted, and the finished ones are kept. To continue, run the "
                    "same command again."
                ) from error
            yield worker, result

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self.pools:
            pool.shutdown(cancel_futures=True)


# What follows runs in the workers.

_env: Env | None = None


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    os.environ.setdefault("LP_NUM_THREADS", "0")  # the workers fill the cores; software rendering needs no more threads
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    multiprocessing.util.Finalize(
        None, _close, exitpriority=0
    )  # EGL prints tracebacks if left to the interpreter's exit


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _close() -> None:
    global _env
    if _env is not None:
        _env.close()
        _env = None


def _run(make_env: Callable[[Task], Env], task: Task, function: Callable[..., Any], *arguments: Any) -> Any:
    global _env
    if _env is None or _env.task != task:
        _close()
        _env = make_env(task)
    return function(_env, *arguments)
