import logging
import os
import sys
import threading
import warnings

from layerscope._base.silence import silence


def chatter(word):
    print(word)
    print(word, file=sys.stderr)
    logging.getLogger("model").error(word)
    warnings.warn(word, stacklevel=1)


def process_state():
    handlers, filters = list(logging.root.handlers), list(warnings.filters)
    return sys.stdout, sys.stderr, logging.getLogRecordFactory(), handlers, filters


def test_only_the_silenced_thread_loses_its_output(capsys, caplog, recwarn):
    with silence():
        chatter("hidden")
        other = threading.Thread(target=chatter, args=("shown",))
        other.start()
        other.join()
    assert tuple(capsys.readouterr()) == ("shown\n", "shown\n")
    assert caplog.messages == [str(warning.message) for warning in recwarn] == ["shown"]


def test_threads_that_leave_in_the_order_of_entry_restore_the_process(capfd):
    entered, first_left = threading.Event(), threading.Event()

    def second():
        with silence(native=True):
            entered.set()
            first_left.wait()
            chatter("hidden")
            os.write(1, b"hidden")

    before, thread = process_state(), threading.Thread(target=second)
    with silence(native=True):
        thread.start()
        entered.wait()
    first_left.set()
    thread.join()
    os.write(1, b"shown")
    assert process_state() == before
    assert tuple(capfd.readouterr()) == ("shown", "")
