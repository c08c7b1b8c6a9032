"""The libraries that only an extra installs."""

import importlib
from types import ModuleType

from voxfeed.errors import ReadError


def require(module: str, name: str, extra: str = "formats") -> ModuleType:
    """Imports an optional library that is needed to handle the file `name`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ReadError(f'{name}: this format needs {module}. Run: pip install "voxfeed[{extra}]"') from error
