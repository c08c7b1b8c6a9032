"""A plug-in for running the tests on other systems, and with fewer libraries.

`@needs("fork")` skips a test where the system lacks that. With `--required-only`, so does a library that is
missing. Without it a missing library stays a failure, so that a broken environment cannot pass.
"""

import os
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest
from packaging.version import Version

POSIX, LINUX = os.name == "posix", sys.platform == "linux"
FEATURES = {
    "fork": hasattr(os, "fork"),
    "signals": POSIX,
    "resource limits": POSIX,
    "symbolic links": POSIX,
    "named pipes": hasattr(os, "mkfifo"),
    "file descriptors": POSIX,
    "any character in a file's name": POSIX,
    "memfd_create": hasattr(os, "memfd_create"),
    "replacing a file that is mapped": POSIX,
    "torch's HashStore": POSIX,
    "torchrun's store, which needs libuv": POSIX,
    "/proc": LINUX,
}
_OF_MODULES = {"resource": "resource limits", "termios": "pseudo-terminals"}


def needs(*features):
    missing = [feature for feature in features if not FEATURES[feature]]
    return pytest.mark.skipif(bool(missing), reason=f"this system lacks {' and '.join(missing)}")


def skip_before(library, release, feature):
    """For a feature that an older library lacks, or that the test needs to write its file."""
    if Version(metadata.version(library)) < Version(release):
        pytest.skip(f"{feature} needs {library} {release}")


def pytest_addoption(parser):
    parser.addoption("--required-only", action="store_true", help="skip what needs a library that is not installed")


def _lack(error, config):
    """What is missing, if that is the cause of the error."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or error.__context__
    name = (error.name or "").partition(".")[0] if error else ""
    if name in _OF_MODULES:
        return f"this system lacks {_OF_MODULES[name]}"
    is_library = name not in ("", "voxfeed", "tests", "benchmarks", *sys.stdlib_module_names)
    if is_library and config.getoption("--required-only") and not find_spec(name):
        return f"{name} is not installed"
    return None


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if lack := _lack(error, self.config):
                pytest.skip(lack, allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and (lack := _lack(call.excinfo.value, item.config)):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1] + 1, f"Skipped: {lack}")
    return report
