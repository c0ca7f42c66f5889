"""Chooses what runs a job, and opens it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from layerscope._request.target import DEFAULT_TIMEOUT_S
from layerscope._sessions.job import Job, Program, Trace
from layerscope._sessions.local import local_session
from layerscope._sessions.session import NoOutputsError, Session

PROFILE_WARMUP_RUNS = 2


def create_session(job: Job, timeout: float | None) -> Session | Program:
    """Return what runs the job, not yet opened. The caller must close it."""
    timeout = timeout or DEFAULT_TIMEOUT_S
    if job.runtime.toolkit:
        return job.runtime.toolkit(job, timeout)
    if job.target.is_remote or job.target.runner:
        from layerscope._sessions.remote import remote_session

        return remote_session(job, timeout)
    return local_session(job, timeout)


@contextmanager
def open_session(job: Job, timeout: float | None = None) -> Iterator[Session]:
    """Open a job in order to `infer`. Raise NoOutputsError if only a program can run it."""
    with closing(create_session(job, timeout)) as session:
        if isinstance(session, Program):
            raise NoOutputsError(
                f"The program that runs {job.runtime.name} here can't return outputs for samples."
            )
        session.open()
        yield session


@contextmanager
def trace_job(job: Job, runs: int, timeout: float | None) -> Iterator[Trace]:
    """Run a job with the runtime's profiler on. The trace's files last until the block ends."""
    with closing(create_session(job.with_options(profile=True), timeout)) as session:
        if not isinstance(session, Program):
            session.open()
            session.warm_up(PROFILE_WARMUP_RUNS)
        yield session.trace(runs)
