"""Has Wine prefer the C++ runtime that comes with Python. With its own, an error from torch corrupts the heap."""

import winreg

with winreg.CreateKey(winreg.HKEY_CURRENT_USER, r"Software\Wine\DllOverrides") as key:
    for library in ("msvcp140", "vcruntime140", "vcruntime140_1"):
        winreg.SetValueEx(key, library, 0, winreg.REG_SZ, "native,builtin")
