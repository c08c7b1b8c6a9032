import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # importing it would ask the internet for a newer release

# A job in the background starts with Ctrl-C ignored, and would pass that on to the children that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def corpus():
    """The folder of public sample files, which lies beside the checkout and is read in place."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("the corpus of public files, ../shared/corpus, is absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOXFEED_CACHE", str(tmp_path_factory.mktemp("voxfeed-cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """With every framework imported, a full collection stops all threads for over a second. So they are left out."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
