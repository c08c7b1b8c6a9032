"""Where the user's code runs. `UserCodeExecutor` chooses the place, and the rest is its worker processes.

Workers are forked from a server. That is a snapshot of the trainer, or else a clean interpreter, to whose workers the
code is sent in a `Package`. Only `launcher`, `server` and `channel` make calls that need POSIX.
"""

from voxfeed.workers.executor import UserCodeExecutor

__all__ = ["UserCodeExecutor"]
