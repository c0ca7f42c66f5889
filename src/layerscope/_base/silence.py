"""Hides what frameworks and models print, log and warn, so that it stays out of a report.

The streams, the log and the warning filters belong to the whole process. So the first thread to
enter installs filters that drop the output of silenced threads only, and the last to leave
removes them.
"""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import TextIO, cast

_is_silenced = ContextVar("is_silenced", default=False)
_prints_to_stderr = ContextVar("prints_to_stderr", default=False)


@contextmanager
def silence(*, native: bool = False) -> Iterator[None]:
    """Drop this thread's prints, log records and warnings in the block.

    With `native`, also drop what C libraries and child processes print. They write to the file
    descriptors, which all threads share.
    """
    with ExitStack() as stack:
        stack.enter_context(_python_filters.use())
        if native:
            stack.enter_context(_null_descriptors.use())
        stack.callback(_is_silenced.reset, _is_silenced.set(True))
        warnings.filterwarnings("ignore", category=_SilencedWarning)
        yield


@contextmanager
def print_to_stderr() -> Iterator[None]:
    """Send this thread's prints to standard error. Warning filters last only for the block."""
    with _python_filters.use(), ExitStack() as stack:
        stack.callback(_prints_to_stderr.reset, _prints_to_stderr.set(True))
        yield


class _SharedChange:
    """A change to the process that lasts while at least one thread uses it."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply, self._undo = apply, ExitStack()
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def use(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._apply(self._undo)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


class _FilteredStream:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream, self._stderr = stream, sys.stderr

    def write(self, text: str) -> int:
        stream = self._stderr if _prints_to_stderr.get() else self._stream
        return len(text) if _is_silenced.get() or not stream else stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _MatchesWhenSilenced(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return cls is category or _is_silenced.get()


class _SilencedWarning(Warning, metaclass=_MatchesWhenSilenced):
    """In a silenced thread, every warning belongs to this category."""


def _install_python_filters(undo: ExitStack) -> None:
    undo.enter_context(redirect_stdout(cast(TextIO, _FilteredStream(sys.stdout))))
    undo.enter_context(redirect_stderr(cast(TextIO, _FilteredStream(sys.stderr))))
    undo.enter_context(warnings.catch_warnings())
    make_record = logging.getLogRecordFactory()

    def make_filtered_record(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if _is_silenced.get():
            record.levelno = -1  # below the level of every handler
        return record

    logging.setLogRecordFactory(make_filtered_record)
    undo.callback(logging.setLogRecordFactory, make_record)
    # logging.warning() would give a root logger without handlers a permanent one.
    if not logging.root.handlers and logging.lastResort:
        logging.root.addHandler(logging.lastResort)
        undo.callback(logging.root.removeHandler, logging.lastResort)


def _redirect_descriptors(undo: ExitStack) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    with open(os.devnull, "wb") as null:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(null.fileno(), descriptor)


_python_filters = _SharedChange(_install_python_filters)
_null_descriptors = _SharedChange(_redirect_descriptors)
