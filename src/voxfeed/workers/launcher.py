"""Starts workers: forked from a snapshot of the trainer, forked from the one clean server, or each a new interpreter.

Each has a connection for its calls, and a leash: it is killed when the trainer's end of that closes.
"""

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
import weakref
from collections.abc import Iterator
from multiprocessing import reduction

from voxfeed.util import compat
from voxfeed.workers.channel import Channel, Kind, socket_pair
from voxfeed.workers.package import Package, UserCode
from voxfeed.workers.pickling import Route, route_to_fork
from voxfeed.workers.server import EXIT_STATUS, serve

# The clean server spares each worker the import of torch. Windows cannot fork, and macOS's libraries crash in one.
USES_CLEAN_SERVER = sys.platform == "linux"

# Imported once in the clean server, if the trainer uses them. They leave nothing behind that a fork breaks.
_SAFE_TO_PRELOAD = (
    *("voxfeed.loading.loader", "PIL.Image", "h5py", "monai", "nibabel"),
    *("pydicom", "scipy.ndimage", "tifffile", "torchio"),
)
_SECONDS_TO_STOP = 1.0

_servers: list["ForkServer"] = []  # a clean one that has died is kept, as its workers may still be working
_starting_clean = threading.Lock()


class Child:
    """The trainer's ends of a new worker, which may still be starting. Raises OSError."""

    def __init__(self, source: "ForkServer | Package") -> None:
        (self.connection, connection), (self._leash, leash) = socket_pair(), socket_pair()
        self._interpreter: subprocess.Popen | None = None
        with connection, leash, contextlib.ExitStack() as on_failure:
            on_failure.callback(_close, self.connection, self._leash, None)
            if isinstance(source, ForkServer):
                source.fork(connection.fileno(), leash.fileno())
            elif USES_CLEAN_SERVER:
                modules = [name for name in _SAFE_TO_PRELOAD if name in sys.modules]
                Channel(self.connection).send(Kind.PRELOAD, pickle.dumps(modules))
                _clean_server().fork(connection.fileno(), leash.fileno(), source.file.fileno())
            else:
                self._interpreter = _spawn(connection, leash, source.file.fileno())
            on_failure.pop_all()
        self.close = weakref.finalize(self, _close, self.connection, self._leash, self._interpreter)
        self.close.atexit = False

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)

    def wait(self, seconds: float) -> int | None:
        """The exit code, or minus the signal; None if it is not known in time."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if self._interpreter is not None:
                return self._interpreter.wait(max(seconds, 0))
            self._leash.settimeout(max(seconds, 0))
            if status := self._leash.recv(EXIT_STATUS.size, socket.MSG_PEEK):
                return EXIT_STATUS.unpack(status)[0]
        return None


class ForkServer:
    """With `code`, a snapshot of this process as it is now. Without, a new interpreter. Raises OSError."""

    def __init__(self, code: UserCode | None = None) -> None:
        self.is_clean = code is None
        self.route = Route({}) if code is None else route_to_fork()
        self._sending = threading.Lock()
        self._pid: int | None = None  # until it has been reaped
        with _interrupt_deferred():
            (self._control, control), (self._leash, leash) = socket_pair(), socket_pair()
            _servers.append(self)  # before the fork, whose child closes our ends
            try:
                with control, leash:
                    if code is None:
                        interpreter = _spawn(control, leash)
                        self._pid, interpreter.returncode = interpreter.pid, 0  # so that Popen leaves it to us
                    else:
                        self._pid = _snapshot(control, code)
                    _kill_group_on_hangup(leash, self._pid)
            except BaseException:
                self.close()
                raise

    def fork(self, *descriptors: int) -> None:
        """Asks for a worker with this connection, leash and package, without waiting for it."""
        with self._sending, open(os.devnull, "wb") as nowhere:
            streams = [number if _is_open_stream(number) else nowhere.fileno() for number in (1, 2)]
            reduction.sendfds(self._control, [*streams, *descriptors])

    def has_ended(self, within: float = 0) -> bool:
        deadline = time.monotonic() + within
        with contextlib.suppress(ChildProcessError):
            while (pid := self._pid) and not os.waitpid(pid, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
        self._pid = None
        return True

    def close(self) -> None:
        self._control.close()
        if not self.has_ended(_SECONDS_TO_STOP) and (pid := self._pid):  # it reaps its workers first
            os.kill(pid, signal.SIGKILL)
            self.has_ended(_SECONDS_TO_STOP)
        self._leash.close()
        with contextlib.suppress(ValueError):
            _servers.remove(self)


def _clean_server() -> ForkServer:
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


def _spawn(connection: socket.socket, leash: socket.socket, package: int | None = None) -> subprocess.Popen:
    """The clean server or, with a package, one worker."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("there is no Python interpreter to start")
    flags = {"-P": True, "-B": sys.dont_write_bytecode, "-s": sys.flags.no_user_site, "-Xutf8": sys.flags.utf8_mode}
    options = [flag for flag, wanted in flags.items() if wanted] + ["-O"] * sys.flags.optimize
    arguments = [*options, "-m", "voxfeed.workers"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a library that asks for CUDA on import must not start it
    }
    if sys.platform == "win32":
        import msvcrt

        os.set_handle_inheritable(handle := msvcrt.get_osfhandle(package), True)
        # A socket is shared with one process, so that must not be a virtual environment's launcher.
        if (executable := compat.base_interpreter()) != sys.executable:
            environment["__PYVENV_LAUNCHER__"] = sys.executable
        process = subprocess.Popen(
            [executable, *arguments, str(handle)],
            stdin=subprocess.PIPE,
            env=environment,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        with process.stdin:
            pickle.dump([connection.share(process.pid), leash.share(process.pid)], process.stdin)
        return process
    descriptors = [connection.fileno(), leash.fileno(), *([] if package is None else [package])]
    return subprocess.Popen(
        [sys.executable, *arguments, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if package is None else None,
        env=environment,
        pass_fds=descriptors,
        start_new_session=True,
    )


def _close(connection: socket.socket, leash: socket.socket, interpreter: subprocess.Popen | None) -> None:
    connection.close()
    leash.close()
    if interpreter is not None:
        interpreter.kill()
        interpreter.wait()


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


def _is_open_stream(number: int) -> bool:
    try:
        return os.get_inheritable(number)  # else the stream was closed, and Python has reused its number
    except OSError:
        return False


def _kill_group_on_hangup(leash: socket.socket, group: int) -> None:
    """Have Linux kill the server and all below it once the other end closes, whatever they are doing.

    Elsewhere the server does so itself, when it sees its connection close.
    """
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(leash, fcntl.F_SETOWN, -group)
            fcntl.fcntl(leash, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(leash, fcntl.F_SETFL, os.O_ASYNC)


@atexit.register
def _close_servers() -> None:
    for server in _servers[:]:
        server.close()


def _leave_servers_to_parent() -> None:
    global _starting_clean
    _starting_clean = threading.Lock()
    for server in _servers:
        server._pid = None
    _close_servers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_servers_to_parent)
