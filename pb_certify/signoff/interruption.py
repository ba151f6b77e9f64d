"""Stopping a sign-off between two episodes."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interruption:
    """Lets SIGINT and SIGTERM end the wait for an episode, but never the counting of one or the writing of files."""

    def __init__(self) -> None:
        self.number, self.waiting = 0, False

    def handle(self, number: int, frame: Any) -> None:
        self.number = number
        if self.waiting:
            self.waiting = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGINT, signal.SIGTERM:
                    stack.callback(signal.signal, number, signal.signal(number, self.handle))
            yield

    def wait_for(self, function: Any, *arguments: Any) -> Any:
        self.waiting = True
        try:
            if self.number:
                raise KeyboardInterrupt
            return function(*arguments)
        finally:
            self.waiting = False
