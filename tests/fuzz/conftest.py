import sys

import pytest


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    from tests.fuzz.samples import write_all

    write_all(root := tmp_path_factory.mktemp("samples"))
    return root


@pytest.fixture(scope="session")
def child():
    from tests.fuzz.child import Child

    if sys.platform != "linux":
        pytest.skip("the peak of memory is read from /proc")
    yield (child := Child())
    child.close()
