import contextlib
import operator

import pytest

from voxfeed.workers import Package, ProcessPool


@pytest.fixture
def make_pool():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(ProcessPool(*args, **options)))


@pytest.fixture
def pool(make_pool):
    return make_pool(1)


@pytest.fixture
def run(pool):
    """The value of `code(argument)` in a worker."""

    def run(code, argument=None, **options):
        with contextlib.closing(Package(code)) as package:
            return pool.call(package, operator.call, argument, **options).value

    return run
