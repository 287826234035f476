"""The caller's end of the pipe to a worker process, which survives exceptions, Ctrl-C and the worker's death."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds enum lookups that take a quarter of a step
import contextlib
import math
import pickle
import select
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import FrameType

from sb3_shapefix.envs.remote import Failure
from sb3_shapefix.errors import InputError

# How long `close` waits for a worker that is still at work on something else, and then for its env's own `close`.
_BUSY_SECONDS, _CLOSE_SECONDS = 5, 60
_POLL_SECONDS = 0.2


def _poller(connection: Connection) -> Callable[[], object]:
    """``connection.poll`` sets up a new selector for each call, so it is used only where nothing else works."""
    if not hasattr(select, "poll"):
        return partial(connection.poll, _POLL_SECONDS)
    selector = select.poll()
    selector.register(connection, select.POLLIN)
    return partial(selector.poll, 1000 * _POLL_SECONDS)


class DeferredInterrupt:
    """Holds Ctrl-C back until its block ends, so that no message is cut in half. A second Ctrl-C comes at once."""

    def __init__(self) -> None:
        self._depth = 0
        self._pending = False
        self._handler: Callable[[int, FrameType | None], object] | None = None

    def __enter__(self) -> None:
        if not self._depth and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                signal.signal(signal.SIGINT, self._defer)
                self._handler = handler
        self._depth += 1

    def _defer(self, number: int, frame: FrameType | None) -> None:
        self._pending = not self._pending
        if not self._pending and self._handler:
            self._handler(number, frame)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and (handler := self._handler):
            self._handler = None
            signal.signal(signal.SIGINT, handler)
            if self._pending:
                self._pending = False
                handler(signal.SIGINT, None)


class WorkerPipe:
    """Raises a worker's exceptions, and never waits for a reply that cannot come."""

    def __init__(self, connection: Connection, process: BaseProcess, index: int, deferred: DeferredInterrupt) -> None:
        self._connection, self._process, self._index, self._deferred = connection, process, index, deferred
        self._poll = _poller(connection)
        self._replies: deque[bytes] = deque()  # received, and not yet read
        self._busy = False  # whether the worker owes a reply
        self._ready = False  # whether that has begun to arrive
        self._transferring = False  # it stays True if a transfer was interrupted, which leaves half a message

    def __getattr__(self, name: str) -> object:
        return getattr(self._connection, name)

    def send(self, request: tuple[str, object]) -> None:
        # Other requests may carry what only multiprocessing's slower pickler can send, such as a Connection.
        message = pickle.dumps(request) if request[0] == "step" else ForkingPickler.dumps(request)
        self.receive()
        with self._deferred:
            self._transferring = True
            try:
                self._connection.send_bytes(message)
            except OSError:
                raise self._lost() from None
            self._busy, self._transferring = True, False

    def recv(self) -> tuple:
        if not self._replies:
            self.receive()
        if not self._replies:
            raise InputError("SubprocVecEnv has no step to wait for. Call step_wait() right after step_async().")
        return Failure.check(pickle.loads(self._replies.popleft()))

    def wait(self, seconds: float = math.inf) -> None:
        """Wait until the reply that the worker owes, if any, can be received. Ctrl-C does no harm here."""
        if self._transferring:
            raise self._lost()
        while self._busy and not self._ready:
            self._ready = bool(self._poll())
            seconds -= _POLL_SECONDS
            # A child of a dead worker may keep the pipe open, so the process is looked at too.
            if not self._ready and (seconds <= 0 or not (self._process.is_alive() or self._connection.poll())):
                raise self._lost()

    def receive(self, seconds: float = math.inf) -> None:
        """Add the reply that the worker owes, if any, to those not yet read."""
        self.wait(seconds)
        if self._busy:
            with self._deferred:
                self._transferring = True
                try:
                    self._replies.append(self._connection.recv_bytes())
                except (EOFError, OSError):
                    raise self._lost() from None
                self._busy = self._ready = self._transferring = False

    def drop_replies(self, seconds: float = math.inf) -> None:
        """An exception or Ctrl-C leaves replies behind, which must not pass for those to the next request."""
        self.receive(seconds)
        self._replies.clear()

    def _lost(self) -> EOFError:
        self._process.join(_POLL_SECONDS)
        worker, code = f"Worker {self._index} of SubprocVecEnv (pid {self._process.pid})", self._process.exitcode
        if code is None:
            return EOFError(f"{worker} has exited or crashed, or a message was cut off. Make a new VecEnv.")
        return EOFError(f"{worker} has exited or crashed, with exit code {code}. DummyVecEnv will show where.")

    def request_close(self) -> None:
        with contextlib.suppress(EOFError):
            self.drop_replies(_BUSY_SECONDS)
            return self.send(("close", None))
        self._process.kill()

    def finish_close(self) -> bytes | None:
        """End the worker. Return the failure that its env's ``close`` sent, if any."""
        self._replies.clear()
        with contextlib.suppress(EOFError):  # which is how a worker that has closed its env answers
            self.receive(_CLOSE_SECONDS)
        self.kill(patience=0 if self._replies else _BUSY_SECONDS)
        return self._replies.pop() if self._replies else None

    def kill(self, patience: float = 0) -> None:
        self._process.join(patience)
        self._process.kill()
        self._process.join()
        self._connection.close()
