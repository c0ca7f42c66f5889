import io

from layerscope._base import progress
from layerscope._cli import progress as shown


def log_of(events, monkeypatch):
    """Each event is a time, a function of `progress` and a message."""
    now, stream = [0], io.BytesIO()
    monkeypatch.setattr(shown, "monotonic", lambda: now[0])
    with progress.listening(shown.StepLog(stream)):
        for now[0], report, message in events:
            report(message)
    return stream.getvalue().decode().splitlines()


def test_short_work_prints_nothing(monkeypatch):
    assert not log_of([(1, progress.step, "quick")] * 9, monkeypatch)
    assert not log_of([(60, progress.step, "few")] * 3, monkeypatch)


def test_long_work_prints_each_step_and_a_rare_update(monkeypatch):
    def nested(message):
        with progress.details():
            progress.step(message)

    steps = [(n, progress.step, f"step {n}") for n in range(4)]
    updates = [(4, nested, "hidden"), (14, progress.update, "slow"), (15, progress.update, "soon")]
    expected = [*(f"[  {n} s] step {n}" for n in range(4)), "[ 14 s] slow"]
    assert log_of(steps + updates, monkeypatch) == expected
