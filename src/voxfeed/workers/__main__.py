"""The fork server. It forks a worker for each request, reports how each one ends, and ends with the trainer.

A request brings the worker's connection, its leash, and the trainer's stdout and stderr. The exit status is written
to the leash; when the trainer hangs up the leash, the worker is killed.
"""

import contextlib
import gc
import importlib
import os
import pickle
import selectors
import signal
import socket
import sys
import traceback
import warnings
from typing import NoReturn

from voxfeed.workers.channel import Channel
from voxfeed.workers.launcher import EXIT_STATUS
from voxfeed.workers.worker import Worker


class Server:
    def __init__(self, control: socket.socket) -> None:
        self._control = Channel(control)
        self._workers: dict[int, tuple[socket.socket, socket.socket]] = {}
        self._preloaded: set[str] = set()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        signal.set_wakeup_fd(self._wake_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started this process may have blocked some
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)

    def serve(self) -> None:
        try:
            while True:
                key, _ = self._selector.select()[0]
                if key.fileobj is self._control.socket:
                    self._fork()
                elif key.fileobj is self._wake_reader:
                    self._wake_reader.recv(4096)
                    self._reap()
                else:
                    self._selector.unregister(key.fileobj)
                    os.kill(key.data, signal.SIGKILL)
        except (EOFError, ConnectionError):
            for pid in self._workers:
                os.kill(pid, signal.SIGKILL)
            for pid in self._workers:
                os.waitpid(pid, 0)

    def _fork(self) -> None:
        modules = pickle.loads(self._control.receive().payload)
        descriptors, self._control.descriptors = self._control.descriptors, []
        connection, leash = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
        self._preload(modules)
        try:
            with warnings.catch_warnings(action="ignore"):  # about BLAS's idle threads, which handle forks
                pid = os.fork()
        except OSError:  # the trainer sees a worker that could not start
            traceback.print_exc()
            connection.close()
            leash.close()
        else:
            if pid == 0:
                leash.close()
                self._become_worker(connection, descriptors[2:])
            self._workers[pid] = connection, leash
            self._selector.register(leash, selectors.EVENT_READ, pid)
        for descriptor in descriptors[2:]:
            os.close(descriptor)

    def _preload(self, modules: list[str]) -> None:
        for module in modules:
            if module not in self._preloaded:
                self._preloaded.add(module)
                with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                    importlib.import_module(module)
        gc.freeze()  # else a worker's collections would touch, and so copy, every inherited object

    def _become_worker(self, connection: socket.socket, streams: list[int]) -> NoReturn:
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            others = [end for ends in self._workers.values() for end in ends]
            for end in (self._control.socket, self._wake_reader, self._wake_writer, *others):
                end.close()
            for number, descriptor in enumerate(streams, 1):
                os.dup2(descriptor, number)
                os.close(descriptor)
            connection.set_inheritable(False)
            Worker(connection).serve()
            status = 0
        except SystemExit as request:
            status = request.code if isinstance(request.code, int) else int(request.code is not None)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _reap(self) -> None:
        for pid in list(self._workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                connection, leash = self._workers.pop(pid)
                with contextlib.suppress(KeyError):
                    self._selector.unregister(leash)
                with leash, contextlib.suppress(OSError):
                    leash.sendall(EXIT_STATUS.pack(os.waitstatus_to_exitcode(status)))
                with connection, contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # the worker's own children may still hold it open


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        Server(socket.socket(fileno=int(sys.argv[1]))).serve()
    except BaseException:
        traceback.print_exc()
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # with whatever the workers started


if __name__ == "__main__":
    main()
