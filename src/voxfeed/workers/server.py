"""The fork server. It forks a worker for each request, reports how each one ends, and ends with the trainer.

A request brings the trainer's stdout and stderr, and the worker's connection, leash and package. The exit status is
written to the leash; when the trainer hangs up the leash, the worker is killed.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import selectors
import signal
import socket
import struct
import traceback
import warnings
from multiprocessing import reduction
from pathlib import Path
from typing import Any, NoReturn

from voxfeed.workers.channel import Channel
from voxfeed.workers.package import UserCode
from voxfeed.workers.worker import Worker

EXIT_STATUS = struct.Struct("=i")


def serve(control: socket.socket, inherited: UserCode | None) -> NoReturn:
    """`inherited` is the code, in a snapshot of the trainer. Never returns to the program that it was forked from."""
    try:
        _Server(control, inherited).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # with whatever the workers started
        os._exit(1)


class _Server:
    def __init__(self, control: socket.socket, inherited: UserCode | None) -> None:
        gc.freeze()  # else collections would touch, and so copy, every inherited object
        _name_process("voxfeed-server")
        multiprocessing.current_process().daemon = False  # or it could have no children
        self._control, self._inherited = control, inherited
        self._workers: dict[Any, tuple[socket.socket, socket.socket]] = {}
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        signal.set_wakeup_fd(self._wake_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The trainer's handlers, such as one that saves a checkpoint, must not run here.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD, signal.SIGTERM})
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)

    def serve(self) -> None:
        try:
            while True:
                key, _ = self._selector.select()[0]
                if key.fileobj is self._control:
                    self._fork()
                elif key.fileobj is self._wake_reader:
                    self._wake_reader.recv(4096)
                    self._reap()
                else:
                    self._selector.unregister(key.fileobj)
                    key.data.kill()
        except (EOFError, ConnectionError):
            for worker in self._workers:
                worker.kill()
            for worker in self._workers:
                worker.join()

    def _fork(self) -> None:
        descriptors = reduction.recvfds(self._control, 5)
        connection, leash = (socket.socket(fileno=descriptors.pop(2)) for _ in range(2))
        for module in () if self._inherited else pickle.loads(Channel(connection).receive().payload):
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                importlib.import_module(module)
        gc.freeze()
        # Through multiprocessing, so that the user's queues, locks and proxies renew themselves as they do under torch.
        worker = multiprocessing.get_context("fork").Process(
            target=self._become_worker, args=(connection, leash, descriptors), name="voxfeed-worker"
        )
        try:
            worker.start()
        except OSError:  # the trainer sees a worker that could not start
            traceback.print_exc()
            connection.close()
            leash.close()
        else:
            self._workers[worker] = connection, leash
            self._selector.register(leash, selectors.EVENT_READ, worker)
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_worker(self, connection: socket.socket, leash: socket.socket, descriptors: list[int]) -> None:
        _name_process("voxfeed-worker")
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        others = [end for ends in self._workers.values() for end in ends]
        for end in (leash, self._control, self._wake_reader, self._wake_writer, *others):
            end.close()
        for number, descriptor in enumerate(descriptors[:2], 1):
            os.dup2(descriptor, number)
            os.close(descriptor)
        Worker(connection, self._inherited or descriptors[2]).serve()

    def _reap(self) -> None:
        for worker in [worker for worker in self._workers if worker.exitcode is not None]:
            connection, leash = self._workers.pop(worker)
            with contextlib.suppress(KeyError):
                self._selector.unregister(leash)
            with leash, contextlib.suppress(OSError):
                leash.sendall(EXIT_STATUS.pack(worker.exitcode))
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # the worker's own children may still hold it open
            worker.close()


def _name_process(name: str) -> None:
    """For `top`, where a fork would look like a second trainer. Linux only."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
