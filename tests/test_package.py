"""The quick form of `make package`: only the wheel is installed, and its dependencies are borrowed."""

import importlib.metadata
import subprocess
import sys
import venv

import pytest
from packaging.requirements import Requirement

from tests.installing import build_wheel, run, run_demo
from tests.platforms import needs


def dependencies(requirements, extras=("",), found=None):
    """The installed distributions that these requirements bring in, by name."""
    found = {} if found is None else found
    for requirement in map(Requirement, requirements or ()):
        if requirement.marker is None or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            distribution = importlib.metadata.distribution(requirement.name)
            if distribution.name not in found:
                found[distribution.name] = distribution
                dependencies(distribution.requires, ("", *requirement.extras), found)
    return found


@needs("symbolic links")
@pytest.mark.timeout(600)
def test_the_wheel_runs_the_demo_with_only_the_dependencies_that_it_declares(tmp_path):
    wheel = build_wheel(sys.executable, tmp_path, "--no-build-isolation", "--no-index")
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", "--no-compile", wheel)

    [packages] = environment.glob("lib/*/site-packages")
    [installed] = importlib.metadata.distributions(path=[str(packages)])
    for distribution in dependencies(installed.requires).values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():  # namespace packages are shared
                (packages / name).symlink_to(distribution.locate_file(name))
    assert subprocess.run([python, "-c", "import h5py"], capture_output=True).returncode, "an extra has come along"

    run_demo(environment, "--seconds", 1, "--memory", "24MiB")
