"""The processes that run the user's code.

The trainer pickles the code into a `Package`, and calls it through a `ProcessPool`. Workers are forked from a server
that has imported torch and done nothing else, so they inherit no CUDA context, lock or thread from the trainer.
"""

from voxfeed.workers.package import Package
from voxfeed.workers.pickling import NotPortable
from voxfeed.workers.pool import ProcessPool
from voxfeed.workers.process import Reply

__all__ = ["NotPortable", "Package", "ProcessPool", "Reply"]
