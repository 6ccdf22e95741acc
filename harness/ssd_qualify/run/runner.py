"""Spreads cases over workers, and goes on after a fault."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ..bundle import Json
from ..case import Case
from ..errors import Refusal
from ..interrupts import uninterrupted
from . import tasks
from .results import Result
from .worker import Fault, Hang, Worker

T = TypeVar("T")

START_SECONDS = 600  # importing torch from a cold network disk
# Each fault costs a new process, so a route that faults on everything would take hours to say so.
FAULTS_PER_ROUTE = 2


class Runner:
    """A pool of workers. All of them start at once, and end with the `with` block."""

    def __init__(self, setup: tasks.Setup, jobs: int, timeout: float) -> None:
        self.setup, self._timeout = setup, timeout
        self._workers: list[Worker | None] = [None] * jobs
        self._started: dict[Worker, Json] = {}
        self._faults: collections.Counter[str] = collections.Counter()
        self._lock, self._stopped = threading.Lock(), False

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self._stop()
        self._in_threads(self._retire, range(len(self._workers)))

    def new_worker(self) -> Worker:
        return Worker(self.setup.environment())

    def after_case(self, worker: Worker, result: Result) -> Result:
        return result

    def before_close(self, worker: Worker) -> None:
        """The last chance to read a worker's folder."""

    def start(self) -> Json:
        """What `tasks.start` found."""
        self._in_threads(self._ready, range(len(self._workers)))
        return self._started[self._ready(0)]

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._ready(0).call(self._timeout, function, self.setup, *arguments)
        except Fault:
            self._retire(0)
            raise

    def run(self, cases: Sequence[Case], backends: dict[str, str], report: Callable[[Case, Result], None]) -> None:
        """Reports each case once, in any order. `backends` names the variant that runs each route."""
        queue = collections.deque(case for case in cases if not case.exclusive)
        alone = [case for case in cases if case.exclusive]

        def drain(index: int, shared: bool = True) -> None:
            while not self._stopped:
                with self._lock:
                    case = queue.popleft() if queue else None
                if case is None:
                    break
                result = self._run_case(index, case, backends[case.route])
                with self._lock:
                    if shared and result.out_of_memory:  # the other workers may be to blame
                        alone.append(case)
                    elif not self._stopped:
                        report(case, result)
            if index:
                self._retire(index)  # exclusive cases get the whole GPU

        self._in_threads(drain, range(len(self._workers)))
        queue.extend(alone)
        drain(0, shared=False)

    def _run_case(self, index: int, case: Case, backend: str) -> Result:
        if self._faults[case.route] >= FAULTS_PER_ROUTE:
            return Result("not-run", "its route faulted or hung in earlier cases")
        try:
            worker = self._ready(index)
        except Refusal as refusal:
            self._faults[case.route] += FAULTS_PER_ROUTE
            return Result("not-run", f"no worker could be started for it: {refusal}")
        try:
            return self.after_case(worker, worker.call(self._timeout, tasks.run_case, self.setup, backend, case))
        except Fault as fault:
            with self._lock:
                self._faults[case.route] += FAULTS_PER_ROUTE if isinstance(fault, Hang) else 1
            worker.finish()
            result = self.after_case(
                worker, Result("fail", f"{'hang' if isinstance(fault, Hang) else 'fault'}: {fault}")
            )
            self._retire(index)
            return result

    def _ready(self, index: int) -> Worker:
        with uninterrupted(), self._lock:
            if self._stopped:
                raise Refusal("the run was stopped")
            worker = self._workers[index] = self._workers[index] or self.new_worker()
        if worker not in self._started:
            try:
                self._started[worker] = worker.call(START_SECONDS, tasks.start, self.setup)
            except Fault as fault:
                self._retire(index)
                raise Refusal(f"a worker could not load the bundle: {fault}") from fault
        return worker

    def _retire(self, index: int) -> None:
        worker = self._workers[index]  # it stays listed until it is closed, so that a stop still reaches it
        if worker is not None:
            try:
                self.before_close(worker)
            finally:
                worker.close()
                self._workers[index] = None

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            for worker in filter(None, self._workers):
                worker.kill()

    def _in_threads(self, function: Callable[[int], object], indices: range) -> None:
        with ThreadPoolExecutor(len(indices)) as threads:
            try:
                with uninterrupted():  # a pool never joins a thread whose start was interrupted
                    futures = [threads.submit(function, index) for index in indices]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self._stop()
                raise
