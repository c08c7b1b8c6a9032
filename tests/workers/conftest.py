import contextlib
import operator
import os

import pytest

from voxfeed.workers.package import UserCode
from voxfeed.workers.pool import ProcessPool


@pytest.fixture(params=[True, False], ids=["forked", "clean"])
def fork(request):
    if request.param and not hasattr(os, "fork"):
        pytest.skip("this system cannot fork")
    return request.param


@pytest.fixture
def make_pool(fork):
    with contextlib.ExitStack() as stack:

        def make_pool(code, size=1, **options):
            code = code if isinstance(code, UserCode) else UserCode(code)
            return stack.enter_context(contextlib.closing(ProcessPool(code, size, fork=fork, **options)))

        yield make_pool


@pytest.fixture
def run(fork):
    """The value of `code(argument)` in a worker."""

    def run(code, argument=None, **options):
        with contextlib.closing(ProcessPool(UserCode(code), 1, fork=fork)) as pool:
            return pool.call(operator.call, argument, **options).value

    return run
