"""Reports the steps of long work. Nothing is shown unless the command line listens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Listener = Callable[[str, bool], None]
"""Gets each message, and whether it starts a new step."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def step(message: str) -> None:
    """Announce the work that starts now, such as "Exporting resnet18 to ONNX"."""
    if listener := _listener.get():
        listener(message, True)


def update(message: str) -> None:
    """Say how far the current step is, such as "Timing: round 3 of 20"."""
    if listener := _listener.get():
        listener(message, False)


def details() -> AbstractContextManager[None]:
    """Treat all steps in this context as updates of the current one."""
    outer = _listener.get()
    return listening(lambda message, _: outer(message, False) if outer else None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
