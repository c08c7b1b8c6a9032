"""The trainer's hold on the fork server: one for the whole process, started on demand."""

import atexit
import contextlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading

from voxfeed.errors import WorkerError
from voxfeed.workers.channel import Channel, Kind, socket_pair

EXIT_STATUS = struct.Struct("=i")

# Imported once in the server, if the trainer uses them. Importing these leaves nothing behind that a fork breaks.
_SAFE_TO_PRELOAD = ("PIL.Image", "h5py", "monai", "nibabel", "pydicom", "scipy.ndimage", "tifffile", "torchio")
_SECONDS_TO_STOP = 1.0


class ForkServer:
    def __init__(self) -> None:
        self.has_answered = False
        control, their_control = socket_pair()
        self._control = Channel(control)
        their_lifeline, self._lifeline = os.pipe()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a library that asks for CUDA on import must not start it
        }
        try:
            self.process = subprocess.Popen(
                [sys.executable, *_interpreter_flags(), "-m", "voxfeed.workers", str(their_control.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                pass_fds=(their_control.fileno(), their_lifeline),
                start_new_session=True,
            )
            _kill_group_on_hangup(their_lifeline, self.process.pid)
        except BaseException:
            self.let_go()
            raise
        finally:
            their_control.close()
            os.close(their_lifeline)

    def fork(self, modules: list[str]) -> tuple[socket.socket, socket.socket]:
        """Ask for a worker, without waiting for it. Gives its connection and its leash."""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            ends, descriptors = [], []
            for _ in range(2):
                our_end, their_end = socket_pair()
                ends.append(ours.enter_context(our_end))
                descriptors.append(theirs.enter_context(their_end).fileno())
            for number in (1, 2):
                descriptors.append(_duplicate_stream(number))
                theirs.callback(os.close, descriptors[-1])
            self._control.send(Kind.FORK, pickle.dumps(modules), descriptors=descriptors)
            ours.pop_all()
        return ends[0], ends[1]

    def stop(self) -> None:
        self._control.socket.close()
        if self.has_answered:  # it reaps its workers first
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_SECONDS_TO_STOP)
        self.let_go()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_STOP)

    def let_go(self) -> None:
        self._control.socket.close()
        os.close(self._lifeline)


_lock = threading.Lock()
_servers: list[ForkServer] = []  # the last is in use; a dead one is kept, as its workers may still be working


def fork_worker(modules: list[str]) -> tuple[ForkServer, socket.socket, socket.socket]:
    """A new worker's server, connection and leash. The server imports `modules` first."""
    modules = [*modules, *(module for module in _SAFE_TO_PRELOAD if module in sys.modules)]
    with _lock:
        try:
            if _servers and _servers[-1].process.poll() is None:
                with contextlib.suppress(ConnectionError):
                    return _servers[-1], *_servers[-1].fork(modules)
            _servers.append(ForkServer())
            return _servers[-1], *_servers[-1].fork(modules)
        except OSError as error:
            raise WorkerError(
                f'A worker process could not start ({error}). Lower num_workers, or pass workers="threads".'
            ) from error


def _interpreter_flags() -> list[str]:
    flags = {"-P": True, "-B": sys.dont_write_bytecode, "-s": sys.flags.no_user_site, "-Xutf8": sys.flags.utf8_mode}
    return [flag for flag, wanted in flags.items() if wanted] + ["-O"] * sys.flags.optimize


def _duplicate_stream(number: int) -> int:
    with contextlib.suppress(OSError):
        if os.get_inheritable(number):  # else the stream was closed, and Python has reused its number
            return os.dup(number)
    return os.open(os.devnull, os.O_WRONLY)


def _kill_group_on_hangup(read_end: int, group: int) -> None:
    """Have Linux kill the server and all below it once the pipe's other end closes, whatever they are doing.

    Elsewhere the server does so itself, when it sees its connection close.
    """
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


@atexit.register
def _stop_servers() -> None:
    while _servers:
        _servers.pop().stop()


def _leave_servers_to_parent() -> None:
    global _lock
    _lock = threading.Lock()
    while _servers:
        server = _servers.pop()
        server.let_go()
        server.process.returncode = 0  # not this process's child to wait for


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_servers_to_parent)
