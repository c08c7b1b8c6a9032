"""The trainer's hold on its fork servers: a snapshot for each pool that forks, and one clean server for all others."""

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from voxfeed.workers.channel import Channel, Kind, socket_pair
from voxfeed.workers.package import UserCode
from voxfeed.workers.server import serve

CAN_START = os.name == "posix"

# Imported once in the clean server, if the trainer uses them. They leave nothing behind that a fork breaks.
_SAFE_TO_PRELOAD = (
    *("voxfeed.loading.loader", "PIL.Image", "h5py", "monai", "nibabel"),
    *("pydicom", "scipy.ndimage", "tifffile", "torchio"),
)
_SECONDS_TO_STOP = 1.0

_servers: list["ForkServer"] = []  # a clean one that has died is kept, as its workers may still be working
_starting_clean = threading.Lock()


class ForkServer:
    """With `code`, a snapshot of this process as it is now. Without, a new interpreter. Raises OSError."""

    def __init__(self, code: UserCode | None = None) -> None:
        self.is_clean = code is None
        self.has_answered = False
        self._sending = threading.Lock()
        self._pid: int | None = None  # until it has been reaped
        with _interrupt_deferred():
            control, their_control = socket_pair()
            their_lifeline, self._lifeline = socket.socketpair()
            self._control = Channel(control)
            _servers.append(self)  # before the fork, whose child closes our ends
            try:
                with their_control, their_lifeline:
                    self._pid = _snapshot(their_control, code) if code else _spawn(their_control, their_lifeline)
                    _kill_group_on_hangup(their_lifeline, self._pid)
            except BaseException:
                self.stop()
                raise

    def fork(self) -> tuple[socket.socket, socket.socket]:
        """Ask for a worker, without waiting for it. Gives its connection and its leash."""
        modules = [module for module in _SAFE_TO_PRELOAD if self.is_clean and module in sys.modules]
        with self._sending, contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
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

    def has_ended(self, within: float = 0) -> bool:
        deadline = time.monotonic() + within
        with contextlib.suppress(ChildProcessError):
            while (pid := self._pid) and not os.waitpid(pid, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
        self._pid = None
        return True

    def stop(self) -> None:
        if self not in _servers:  # stopped, or the parent's
            return
        self._control.socket.close()
        if self.has_answered:  # it reaps its workers first
            self.has_ended(_SECONDS_TO_STOP)
        self.let_go()
        if (pid := self._pid) and not self.has_ended():
            os.kill(pid, signal.SIGKILL)
            self.has_ended(_SECONDS_TO_STOP)

    def let_go(self) -> None:
        self._control.socket.close()
        self._lifeline.close()
        with contextlib.suppress(ValueError):
            _servers.remove(self)


def clean_server() -> ForkServer:
    with _starting_clean:
        running = [server for server in _servers[:] if server.is_clean and not server.has_ended()]
        return running[0] if running else ForkServer()


def _snapshot(control: socket.socket, code: UserCode) -> int:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError):  # absent or closed
            stream.flush()
    pid = os.fork()
    try:
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # on both sides, since either may come first
    finally:
        if not pid:
            serve(control, code)
    return pid


def _spawn(control: socket.socket, lifeline: socket.socket) -> int:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("there is no Python interpreter to start")
    flags = {"-P": True, "-B": sys.dont_write_bytecode, "-s": sys.flags.no_user_site, "-Xutf8": sys.flags.utf8_mode}
    options = [flag for flag, wanted in flags.items() if wanted] + ["-O"] * sys.flags.optimize
    process = subprocess.Popen(
        [sys.executable, *options, "-m", "voxfeed.workers", str(control.fileno())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a library that asks for CUDA on import must not start it
        },
        pass_fds=(control.fileno(), lifeline.fileno()),
        start_new_session=True,
    )
    process.returncode = 0  # so that Popen neither reaps it nor warns of it
    return process.pid


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Python drops a Ctrl-C that lands in a fork's hooks, and leaves their locks as they happen to be."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    arrived: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)


def _duplicate_stream(number: int) -> int:
    with contextlib.suppress(OSError):
        if os.get_inheritable(number):  # else the stream was closed, and Python has reused its number
            return os.dup(number)
    return os.open(os.devnull, os.O_WRONLY)


def _kill_group_on_hangup(lifeline: socket.socket, group: int) -> None:
    """Have Linux kill the server and all below it once the other end closes, whatever they are doing.

    Elsewhere the server does so itself, when it sees its connection close.
    """
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


@atexit.register
def _stop_servers() -> None:
    for server in _servers[:]:
        server.stop()


def _leave_servers_to_parent() -> None:
    global _starting_clean
    _starting_clean = threading.Lock()
    for server in _servers[:]:
        server.let_go()
        server._pid = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_servers_to_parent)
