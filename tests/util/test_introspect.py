import json
import os
import sys
import types

import numpy as np
import PIL.Image
import pytest
import torch

import voxfeed as vf
from voxfeed.util.introspect import is_library_file, is_users, reachable, references

FROM_A_FOLDER = {"url": "file:///home/someone/kidneys", "dir_info": {}}


def install(folder, origin=None, installer="pip", source="kidneys/steps.py"):
    (about := folder / "Kidney_Tools-2.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: Kidney-Tools\nVersion: 2.0\n")
    (about / "INSTALLER").write_text(f"{installer}\n")
    (about / "RECORD").write_text(f"{source},sha256=0,1\n")
    if origin:
        (about / "direct_url.json").write_text(json.dumps(origin))
    (folder / "kidneys").mkdir()
    (folder / "kidneys/__init__.py").touch()
    return str(folder / source)


@pytest.mark.parametrize("folder", ["site-packages", "vendored"])
@pytest.mark.parametrize(
    ("origin", "installer", "is_library"),
    [
        (None, "pip", True),
        ({"url": "https://example.org/kidney_tools.whl", "archive_info": {}}, "pip", True),
        (FROM_A_FOLDER, "conda", True),
        (FROM_A_FOLDER, "uv", False),
        ({"url": "file:///home/someone/dist/kidney_tools.whl", "archive_info": {}}, "pip", False),
        ({"url": "https://example.org/kidneys.git", "vcs_info": {"vcs": "git"}}, "pip", False),
    ],
)
def test_metadata_decides_and_the_folders_name_does_not(tmp_path, folder, origin, installer, is_library):
    assert is_library_file(install(tmp_path / folder, origin, installer)) is is_library
    assert not is_library_file(str(tmp_path / folder / "kidneys_train.py"))


def test_a_namespace_can_hold_a_library_and_the_users_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert is_library_file(install(tmp_path, source="lab/tools.py"))
    assert not is_library_file(str(tmp_path / "lab/mine.py"))


@pytest.mark.parametrize("built_here", [False, True])
def test_egg_info_marks_a_systems_package_but_not_a_source_tree(tmp_path, built_here):
    (about := tmp_path / "tools.egg-info").mkdir()
    (about / "top_level.txt").write_text("kidneys\n")
    if built_here:
        (about / "SOURCES.txt").write_text("kidneys.py\n")
    assert is_library_file(str(tmp_path / "kidneys.py")) is not built_here


def test_what_is_installed_here():
    libraries = [os, sys, json.dumps, int, np, np.ndarray, PIL.Image.open, torch._C._nn, torch.nn.Linear, vf.Dataset]
    assert not any(map(is_users, libraries))
    assert all(map(is_users, [install, sys.modules["__main__"], types.ModuleType("made_at_run_time")]))


def test_the_walk_follows_imports_inside_functions_after_all_else(monkeypatch):
    settings = types.ModuleType("walked_settings")
    settings.FAR, settings.UNUSED, near = {"far": 1}, {"unused": 1}, [[[{"near": 1}]]]
    monkeypatch.setitem(sys.modules, "walked_settings", settings)

    def step():
        import walked_settings

        return walked_settings.FAR, near

    assert [item for item in reachable(step) if type(item) is dict] == [{"near": 1}, {"far": 1}]
    assert [each.key for each in references(step) if each.holder is vars(settings)] == ["FAR"]
