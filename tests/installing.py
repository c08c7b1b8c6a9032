"""Installs voxfeed as a user would, outside the checkout, and runs its demo. `make package` runs this file.

It needs only the standard library. The git URL gives the last commit; the wheel is built from the files as they are.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = [str(word) for word in command]
    return subprocess.run(words, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def build_wheel(python, folder, *pip_options):
    """From a copy, since setuptools would also pack whatever an earlier build left in `build/`."""
    source = folder / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, *pip_options, source)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(source / "src").as_posix() for path in source.glob("src/voxfeed/**/*.py")}
    assert not (differing := packed ^ (modules | {"voxfeed/py.typed"})), f"missing or stray in the wheel: {differing}"
    return wheel


def run_demo(environment, *options):
    """Checks that the installed command trains, with the voxfeed of that environment."""
    imported = run(environment / "bin/python", "-c", "import voxfeed; print(voxfeed.__file__)", cwd=environment)
    assert Path(imported.strip()).resolve().is_relative_to(environment.resolve()), imported
    result = json.loads(run(environment / "bin/voxfeed", "demo", "--json", *options, cwd=environment))
    assert result["losses"][-1] < result["losses"][0]
    assert 0 < result["loader_counted_bytes"] <= result["budget_bytes"] < result["data_bytes"]
    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")


def main():
    for kind in ("wheel", "git URL"):
        with tempfile.TemporaryDirectory(prefix="voxfeed-package-") as name:
            environment = Path(name, "environment")
            venv.create(environment, with_pip=True)
            python = environment / "bin/python"
            target = build_wheel(python, Path(name)) if kind == "wheel" else f"git+{ROOT.as_uri()}"
            print(f"Installing {target}", file=sys.stderr)
            run(python, "-m", "pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", target, cwd=name)
            run_demo(environment)
            print(f"The {kind} installs, and its demo runs.", file=sys.stderr)


if __name__ == "__main__":
    main()
