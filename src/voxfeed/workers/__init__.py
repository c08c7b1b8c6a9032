"""Where the user's code runs. `UserCodeExecutor` chooses the place, and the rest is its worker processes.

A forked worker has inherited the code, and a clean one is sent it in a `Package`. `launcher` starts both.
"""

from voxfeed.workers.executor import UserCodeExecutor

__all__ = ["UserCodeExecutor"]
