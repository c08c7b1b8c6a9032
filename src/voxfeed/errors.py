"""The exceptions and the warning that voxfeed raises."""


class VoxfeedError(Exception):
    """The base of every error that voxfeed raises."""


class UsageError(VoxfeedError, ValueError):
    """An argument, or a combination of steps, that cannot work."""


class OutOfRangeError(VoxfeedError, IndexError):
    """An index past the end of a volume or a dataset."""


class ReadError(VoxfeedError):
    """A file that cannot be read as asked. The message names the file, the cause and the way out."""


class MissingFileError(ReadError, FileNotFoundError):
    """A file or folder that is not there."""


class WriteError(VoxfeedError):
    """A file that cannot be written."""


class WorkerError(VoxfeedError, RuntimeError):
    """A worker process that died, timed out or could not start."""


class MemoryBudgetError(VoxfeedError, MemoryError):
    """Work that needs more memory than the budget, or the machine, has."""


class Cancelled(BaseException):
    """Ends a task whose loader has dropped it. It never reaches the user."""


class VoxfeedWarning(UserWarning):
    """Something was left out or worked around, and the result is still right."""
