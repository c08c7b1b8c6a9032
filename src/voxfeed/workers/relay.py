"""A worker's prints, warnings and log records, shown by the trainer, where a notebook or a test captures them."""

import contextlib
import io
import logging
import os
import pickle
import sys
import threading
import traceback
import warnings
from typing import Any

from voxfeed.workers.channel import Channel, Kind, Message
from voxfeed.workers.pickling import TO_TRAINER, dumps

_STREAMS = {1: "stdout", 2: "stderr"}
_shown_warnings: dict[str, dict] = {}  # by file, so that a warning shows once, not once a worker


class Relay(logging.Handler):
    """The worker's side. It sends only inside `with`, during a request, since nobody listens in between."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._pid = os.getpid()
        self._sending = threading.RLock()
        self._listening = False
        self._streams = [
            io.TextIOWrapper(_RelayedFile(self, number), "utf-8", "backslashreplace", "\n", line_buffering=True)
            for number in _STREAMS
        ]
        self._inherited: list[Any] = [sys.stdout, sys.stderr]  # if collected, they would close the trainer's files
        sys.stdout, sys.stderr = self._streams
        warnings.showwarning = self._show_warning
        logging.lastResort = self
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger):  # the trainer has these handlers too, and gets the records
                self._inherited += logger.handlers
                logger.handlers = []

    def __enter__(self) -> None:
        self._listening = True

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            if stream.buffer and not stream.closed:  # the user's code may have detached or closed it
                stream.flush()
        with self._sending:
            self._listening = False

    def send(self, kind: Kind, content: Any) -> bool:
        if os.getpid() != self._pid:  # a process that the user's code forked
            return False
        with self._sending:
            if self._listening:
                self._channel.send(kind, dumps(content, TO_TRAINER)[0])
            return self._listening

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {name: value for name, value in vars(record).items() if type(value) in (str, int, float, bool)}
            self.send(Kind.LOG, {**fields, "msg": self.format(record), "exc_text": None, "stack_info": None})
        except Exception:
            self.handleError(record)

    def _show_warning(
        self, message: Any, category: type[Warning], filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        module = next((f.f_globals.get("__name__") for f in frames if f.f_code.co_filename == filename), None)
        if not self.send(Kind.WARNING, (str(message), category, filename, lineno, module or filename)):
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))


class _RelayedFile(io.FileIO):
    def __init__(self, relay: Relay, number: int) -> None:
        super().__init__(number, "w", closefd=False)
        self._relay = relay

    def write(self, data: Any) -> int:
        if self._relay.send(Kind.OUTPUT, (self.fileno(), bytes(data))):
            return memoryview(data).nbytes
        return super().write(data)


def show(message: Message) -> Exception | None:
    """The trainer's side. Returns the warning if the trainer's filters make it an error."""
    content = pickle.loads(message.payload)
    if message.kind == Kind.OUTPUT:
        stream = getattr(sys, _STREAMS[content[0]])
        with contextlib.suppress(AttributeError, OSError, ValueError):  # absent or closed
            stream.write(content[1].decode(errors="replace"))
            stream.flush()
    elif message.kind == Kind.LOG:
        logging.getLogger(content["name"]).handle(logging.makeLogRecord(content))
    else:
        text, category, filename, lineno, module = content
        warning = category.__new__(category)  # its constructor may want other arguments
        warning.args = (text,)
        try:
            str(warning)
        except Exception:
            warning = UserWarning(f"{category.__name__}: {text}")
        try:
            warnings.warn_explicit(
                warning, category, filename, lineno, module, _shown_warnings.setdefault(filename, {})
            )
        except Warning as error:
            return error
    return None
