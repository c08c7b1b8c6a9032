import ntpath
import os

from voxfeed.io.paths import common_path, relative_path


def test_paths_on_several_drives(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        shared = [common_path([r"D:\scans\a.nii", other]) for other in (r"d:\scans\b.nii", r"E:\scans\b.nii")]
        relative = [relative_path(r"D:\scans\a.nii", folder) for folder in ("d:\\", r"E:\scans", "")]
    assert shared == [r"D:\scans", ""] and relative == [r"scans\a.nii", r"D:\scans\a.nii", r"D:\scans\a.nii"]
