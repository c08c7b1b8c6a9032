"""The clean server. Its argument is the descriptor of its connection to the trainer."""

import socket
import sys

from voxfeed.workers.server import serve

serve(socket.socket(fileno=int(sys.argv[1])), None)
