"""Processes that play numbered episodes."""

import collections
import contextlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from typing import Any

import gymnasium as gym
import loky
import torch
from tqdm import tqdm

from pb_certify.errors import RunError, refuse
from pb_certify.policies.loaded import taking_news, watching_loads, with_news
from pb_certify.sim.environments import EnvFn
from pb_certify.sim.hangs import watching_for_hangs
from pb_certify.sim.seeds import keeping_random_state

Job = Callable[[Any, Any], Any]  # takes an environment, and the numbers of episodes or the like
own_env: Any = None  # in a worker
for_life = contextlib.ExitStack()  # a worker never leaves it


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def like_a_worker() -> Iterator[None]:
    """One thread, for the same rounding, and no mark left on the calling program's generators."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with keeping_random_state():
            yield
    finally:
        torch.set_num_threads(threads)


def prepare_worker(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:  # even after kill -9
            time.sleep(0.2)
        os._exit(0)

    for number in signal.SIGINT, signal.SIGTERM:  # the main process decides what these mean
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf  # or a worker that grows by 300 MB is replaced
    sys.stdout = sys.stderr  # nothing may mix with the result
    for_life.enter_context(watching_loads())


def open_own_env(make_env: EnvFn) -> None:
    global own_env
    for_life.enter_context(watching_for_hangs())
    own_env = make_env()


def work(job: Job, argument: Any) -> Any:
    try:
        return with_news(job(own_env, argument))
    except SystemExit:
        raise RunError("the environment called exit() in a worker") from None


class Workers:
    """Processes that each hold a copy of the environment. With none, `env` plays in this process.

    Each is a pool of its own, so that a job can be given to every one.
    """

    def __init__(self, count: int, make_env: EnvFn, env: gym.Env) -> None:
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        settings: dict[str, Any] = dict(initializer=prepare_worker, initargs=(os.getpid(),), env=one_thread)
        self.env, self.pools = env, [loky.ProcessPoolExecutor(1, **settings) for _ in range(count)]
        self.tasks: list[list[futures.Future]] = [[] for _ in self.pools]
        self.spare: list[gym.Env] = []  # copies that must stay open until the end
        self.pids: set[int] = set()
        try:
            self.pids = {self.result_of(task) for task in [pool.submit(os.getpid) for pool in self.pools]}
            for task in [pool.submit(open_own_env, make_env) for pool in self.pools]:
                self.result_of(task)
        except BaseException:
            self.close()
            raise

    @property
    def alone(self) -> bool:
        return not self.pools

    def result_of(self, task: futures.Future) -> Any:
        """A pool does not notice its worker's death while a process that the environment forked lives on."""
        with contextlib.suppress(loky.BrokenProcessPool):
            while self.pids <= {child.pid for child in multiprocessing.active_children()}:
                if futures.wait([task], timeout=0.2).done:
                    return task.result()
        raise RunError("a worker died (a crash in the environment? If memory ran out, use fewer workers)")

    def work_of(self, task: futures.Future) -> Any:
        return taking_news(*self.result_of(task))

    def submit(self, job: Job, argument: Any) -> futures.Future:
        """To the worker with the least left to do."""
        self.tasks = [[task for task in tasks if not task.done()] for tasks in self.tasks]
        tasks, pool = min(zip(self.tasks, self.pools, strict=True), key=lambda pair: len(pair[0]))
        tasks.append(pool.submit(work, job, argument))
        return tasks[-1]

    def in_each(self, job: Job, argument: Any) -> list[Any]:
        """The job's result in each copy that plays episodes."""
        if self.alone:
            with like_a_worker():
                return [job(self.env, argument)]
        return [*map(self.work_of, [pool.submit(work, job, argument) for pool in self.pools])]

    def in_order(self, jobs: Iterable[tuple[Job, Any]]) -> Generator[Any, None, None]:
        """Results in the order of their jobs, and not as they finish. Workers run a little ahead of the reader."""
        ahead: collections.deque[futures.Future] = collections.deque()
        for job, argument in jobs:
            if self.alone:
                yield job(self.env, argument)
                continue
            ahead.append(self.submit(job, argument))
            if len(ahead) >= 2 * len(self.pools):
                yield self.work_of(ahead.popleft())
        yield from map(self.work_of, ahead)

    def play_all(self, job: Job, episodes: int) -> list[Any]:
        """The job's results for spans of numbers that cover the episodes."""
        size = max(math.ceil(episodes / 100), min(episodes // 10, 5))
        jobs = [(job, range(episodes)[first : first + size]) for first in range(0, episodes, size)]
        with like_a_worker():
            return list(tqdm(self.in_order(jobs), "testing", len(jobs), leave=False, disable=None, unit="chunk"))

    def play_alone(self) -> None:
        """End the processes, and leave all episodes to `env`. An idle worker gets a moment to close its copy."""
        closing = []
        for pool, tasks in zip(self.pools, self.tasks, strict=True):
            if all(task.done() for task in tasks):
                with contextlib.suppress(loky.BrokenProcessPool):
                    closing.append(pool.submit(work, lambda env, _: env.close(), None))
        futures.wait(closing, timeout=2)
        for pool in self.pools:
            pool.shutdown(kill_workers=True)
        self.pools, self.tasks = [], []

    def close(self) -> None:
        self.play_alone()
        for env in {self.env, *self.spare}:
            env.close()


def start_workers(wanted: int | None, make_env: EnvFn, env: gym.Env) -> Workers:
    cores = allowed_cores()
    try:
        return Workers(wanted if wanted is not None else min(cores, 8) if cores > 1 else 0, make_env, env)
    except Exception as error:
        refuse(f"the workers could not start ({error}). --workers 0 runs without them.")
