"""Holding signal handlers back, with a signal at each bytecode of the holding itself."""

import asyncio
import ctypes
import faulthandler
import itertools
import os
import signal
import sys
import threading
from contextlib import suppress
from signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2, getsignal, raise_signal

import pytest

from truestep import signals

NUMBERS = (SIGINT, SIGUSR1, SIGUSR2, SIGTERM)


class Stop(BaseException):
    pass


def stop(*_):
    raise Stop


@pytest.fixture(autouse=True)
def seen():
    """The signals whose handlers have run."""
    log = []
    before = [signal.signal(each, lambda number, _: log.append(number)) for each in NUMBERS]
    yield log
    for number, handler in zip(NUMBERS, before):
        signal.signal(number, handler)


def handlers():
    return [getsignal(number) for number in NUMBERS]


def flags(number):
    """Whether the system restarts calls after the signal, among other things."""
    action = (ctypes.c_uint32 * 64)()
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[34] if sys.platform == "linux" else action[3]


def test_handlers_wait_for_the_outermost_hold(seen):
    before = handlers()
    with signals.held():
        with signals.held():
            raise_signal(SIGTERM)
            raise_signal(SIGINT)
        assert not seen
    assert seen == [SIGTERM, SIGINT] and handlers() == before


def test_a_handler_that_raises_does_not_cancel_the_next(seen):
    signal.signal(SIGUSR1, stop)
    with pytest.raises(Stop), signals.held():
        raise_signal(SIGUSR1)
        raise_signal(SIGTERM)
        seen.append("end")
    assert seen == ["end", SIGTERM]


def test_a_release_runs_what_waits_and_its_new_handlers_are_held_afterwards(seen):
    before = handlers()
    with signals.held():
        raise_signal(SIGTERM)
        with signals.released():
            assert seen == [SIGTERM] and handlers() == before
            raise_signal(SIGUSR1)
            assert seen == [SIGTERM, SIGUSR1]
            signal.signal(SIGUSR2, lambda *_: seen.append("new"))
        raise_signal(SIGUSR2)
        assert len(seen) == 2
    raise_signal(SIGUSR2)
    assert seen[2:] == ["new", "new"]


def test_a_handler_installed_during_a_hold_stays_and_can_call_the_old_one(seen):
    with signals.held():
        old = signal.signal(SIGUSR1, lambda *given: (seen.append("new"), old(*given)))
    raise_signal(SIGUSR1)
    assert seen == ["new", SIGUSR1]


def test_a_second_ctrl_c_acts_at_once(seen):
    with signals.held():
        for number in (SIGTERM, SIGINT, SIGINT, SIGUSR1):
            raise_signal(number)
        assert seen == [SIGINT, SIGINT]
    assert seen[2:] == [SIGTERM, SIGUSR1]
    signal.signal(SIGINT, stop)
    with pytest.raises(Stop), signals.held():
        raise_signal(SIGINT)
        raise_signal(SIGINT)
        seen.clear()
    assert seen and getsignal(SIGINT) is stop


def test_an_interruptible_hold_lets_only_a_plain_ctrl_c_through(seen):
    with signals.held(interruptible=True):
        raise_signal(SIGINT)
        assert not seen
    signal.signal(SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), signals.held(interruptible=True):
        raise_signal(SIGINT)
        seen.append("too late")
    with pytest.raises(KeyboardInterrupt), signals.held(), signals.held(interruptible=True):
        raise_signal(SIGINT)
        seen.append("whole")
    assert seen == [SIGINT, "whole"]


def test_another_thread_neither_holds_nor_releases(seen):
    def enter(context):
        thread = threading.Thread(target=context.__enter__)
        thread.start()
        thread.join()

    enter(signals.held())
    raise_signal(SIGUSR1)
    with signals.held():
        enter(signals.released())
        raise_signal(SIGUSR2)
        assert seen == [SIGUSR1]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_holds_nothing(seen):
    with signals.held():
        raise_signal(SIGTERM)
        if not (child := os.fork()):
            with signals.held():
                raise_signal(SIGUSR1)
            os._exit(seen != [SIGUSR1])
    assert os.waitpid(child, 0)[1] == 0


def test_asyncio_gets_each_signal_once_and_faulthandler_stays(seen, tmp_path):
    async def main():
        asyncio.get_running_loop().add_signal_handler(SIGUSR1, seen.append, "loop")
        before = flags(SIGUSR1)
        with signals.held():
            raise_signal(SIGUSR1)
        await asyncio.sleep(0.02)
        assert flags(SIGUSR1) == before != flags(SIGUSR2)

    asyncio.run(main())
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(SIGTERM, file, all_threads=False, chain=True)
        with signals.held():
            raise_signal(SIGTERM)
        raise_signal(SIGTERM)
        faulthandler.unregister(SIGTERM)
    assert seen == ["loop", SIGTERM, SIGTERM]
    assert (tmp_path / "stacks").read_text().count("most recent call first") == 2


def signal_at(moment, number, work):
    """Send the signal at that bytecode of the module. Returns whether there are so many."""
    count = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != signals.__file__:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == moment:
            sys.settrace(None)
            raise_signal(number)
            return None
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(count) > moment


@pytest.mark.parametrize("action", ["raises", "holds", "installs", "second ctrl-c"])
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_signal_at_any_bytecode(action, stride, seen):
    def other(*_):
        seen.append(SIGUSR1)

    def handler(*_):
        ran.append(len(seen))
        if action == "holds":
            with signals.held(), signals.released(), signals.held():
                pass
        elif action == "installs":
            signal.signal(SIGUSR1, other)
            signal.signal(SIGUSR2, signal.SIG_IGN)
        else:
            raise Stop

    def change():
        seen.append("begin")
        raise_signal(SIGUSR1)
        assert seen[-1] == "begin"
        seen.append("end")

    def work():
        with suppress(Stop), signals.held():
            change()
            with signals.released():
                pass
            if number == SIGINT:
                raise_signal(SIGINT)
            with signals.held():
                change()

    number, first = SIGINT if action == "second ctrl-c" else SIGUSR2, getsignal(SIGUSR1)
    for moment in itertools.count(0, stride):
        ran = []
        seen.clear()
        signal.signal(SIGUSR1, first)
        signal.signal(number, handler)
        signal.siginterrupt(SIGTERM, False)
        expected, before = handlers(), flags(SIGTERM)
        if not signal_at(moment, number, work):
            break
        if action == "installs":
            expected[1:3] = other, signal.SIG_IGN
        assert handlers() == expected and flags(SIGTERM) == before, moment
        assert ran and (number == SIGINT or seen.count("begin") == seen.count("end")), moment
        # As without a hold, an exception may cut short another handler that is just starting.
        lost = seen.count("end") - seen.count(SIGUSR1)
        assert lost <= (action in ("raises", "second ctrl-c")), moment
        with signals.held():
            raise_signal(SIGTERM)
        assert seen[-1] == SIGTERM, moment
    assert moment > 100
