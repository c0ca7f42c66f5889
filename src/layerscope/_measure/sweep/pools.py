"""Where tasks run: local processes or a Dask cluster. Both yield results as they arrive."""

import queue
import socket
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress

from layerscope._base.errors import LayerscopeError, RunError, describe, require
from layerscope._measure.sweep.task import Runner, Task
from layerscope._records import ReportData
from layerscope._request.target import parse_list

Results = Generator[tuple[Task, ReportData], None, None]
CONNECT_TIMEOUT_S = 10


def on_this_machine(tasks: Sequence[Task], jobs: int) -> Results:
    waiting = list(reversed(tasks))
    done: queue.Queue[tuple[Task, ReportData]] = queue.Queue()
    lock = threading.Lock()

    def work(runner: Runner) -> None:
        while True:
            with lock:
                if not waiting:
                    return
                task = waiting.pop()
            try:
                done.put((task, runner.run(task)))
            except Exception as error:  # or the sweep would wait for this row for ever
                done.put((task, task.failed(describe(error))))

    with ExitStack() as stack:
        for _ in range(min(jobs, len(tasks))):
            runner = stack.enter_context(closing(Runner()))
            threading.Thread(target=work, args=(runner,), daemon=True).start()
        try:
            for _ in tasks:
                yield _wait_for(done)
        finally:
            with lock:
                waiting.clear()


def _wait_for(done: "queue.Queue[tuple[Task, ReportData]]") -> tuple[Task, ReportData]:
    while True:
        with suppress(queue.Empty):  # in short waits, since Ctrl-C can't interrupt one on Windows
            return done.get(timeout=0.5)


def on_cluster(tasks: Sequence[Task], address: str) -> Results:
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except ValueError as error:
        raise LayerscopeError(
            f"'{address}' is not a scheduler's address. Write it like tcp://HOST:8786."
        ) from error
    except OSError as error:
        raise RunError(
            f"No Dask scheduler answers at {address}. Start one, or check the address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_S)
        except TimeoutError:
            raise RunError(f"The scheduler at {address} has no worker. Start one.") from None
        futures = {client.submit(_on_worker, task, pure=False): task for task in tasks}
        waiting, last_seen = set(futures), time.monotonic()
        while waiting:
            if (future := next((future for future in waiting if future.done()), None)) is None:
                if client.status == "running" and client.nthreads():
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > CONNECT_TIMEOUT_S:
                    raise RunError(
                        f"The cluster at {address} has no worker left, and {len(waiting)} of the "
                        "models are not done. Start a worker and run the sweep again to resume."
                    )
                time.sleep(0.2)
                continue
            waiting.remove(future)
            try:
                report = future.result()
            except Exception as error:
                report = futures[future].failed(
                    f"The cluster failed: {describe(error)}. Check that its workers are alive "
                    "and have this release of layerscope."
                )
            yield futures[future], report


def _on_worker(task: Task) -> ReportData:
    import distributed

    with ExitStack() as stack:
        for name in devices_used(task):
            stack.enter_context(distributed.Lock(f"layerscope {name}"))
        return stack.enter_context(closing(Runner())).run(task)


def devices_used(task: Task) -> list[str]:
    """List the locks, sorted so that they can't deadlock. Timing takes its whole machine."""
    if task.command != "bench":
        return []
    remote = [
        one for one in parse_list(task.options.get("device")) if one.startswith(("ssh", "adb"))
    ]
    return sorted([f"host:{socket.gethostname()}", *remote])
