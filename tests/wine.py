"""Sets up Windows' Python to run under Wine."""

import sysconfig
import winreg
from pathlib import Path

# With Wine's own C++ runtime, an error from torch corrupts the heap.
with winreg.CreateKey(winreg.HKEY_CURRENT_USER, r"Software\Wine\DllOverrides") as key:
    for library in ("msvcp140", "vcruntime140", "vcruntime140_1"):
        winreg.SetValueEx(key, library, 0, winreg.REG_SZ, "native,builtin")

# Wine lacks CopyFile2, which shutil would call, and PssCaptureSnapshot, which torch's workers call through getppid.
Path(sysconfig.get_path("purelib"), "wine.pth").write_text(
    "import _winapi; del _winapi.CopyFile2\nimport os; os.getppid = lambda: __import__('psutil').Process().ppid()\n"
)
