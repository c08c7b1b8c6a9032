"""A new interpreter: the clean server, or one worker. Its arguments are the handles that it has inherited."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import threading

from voxfeed.workers.server import serve
from voxfeed.workers.worker import Worker


def _end_with(leash: socket.socket) -> None:
    with contextlib.suppress(OSError):
        leash.recv(1)
    os._exit(1)


if sys.platform == "win32":
    import msvcrt

    connection, leash = map(socket.fromshare, pickle.load(sys.stdin.buffer))
    package = msvcrt.open_osfhandle(int(sys.argv[1]), os.O_RDONLY)
else:
    connection, leash = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:3])
    if not sys.argv[3:]:
        serve(connection, None)
    package = int(sys.argv[3])
signal.signal(signal.SIGINT, signal.SIG_IGN)
threading.Thread(target=_end_with, args=(leash,), daemon=True).start()
Worker(connection, package).serve()
os._exit(0)  # as a forked worker ends
