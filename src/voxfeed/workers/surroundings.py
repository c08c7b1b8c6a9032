"""The settings of the training process that a forked worker would have inherited."""

import contextlib
import importlib
import linecache
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# Switches that scripts commonly set at their top, and modules that are imported only to register a codec.
_LIBRARY_SETTINGS = {
    "PIL.Image": ("MAX_IMAGE_PIXELS",),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES",),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "pydicom.config": ("convert_wrong_length_to_UN",),
    "monai.data.meta_obj": ("_TRACK_META",),
    "hdf5plugin": (),
    "pillow_avif": (),
    "pillow_jxl": (),
}


@dataclass
class Surroundings:
    path: list[str]
    arguments: list[str]
    folder: str | None
    environment: dict[str, str]
    manager_key: bytes  # lets a proxy, such as a Manager's dict, reach its manager
    recursion_limit: int
    default_dtype: torch.dtype
    float_errors: Any
    log_levels: dict[str, int]
    library_settings: dict[str, dict[str, Any]]
    cell_sources: dict[str, Any]

    @classmethod
    def capture(cls, source_files: Iterable[str]) -> "Surroundings":
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        return cls(
            path=[entry for entry in sys.path if isinstance(entry, str)],
            arguments=list(sys.argv),
            folder=folder,
            environment=dict(os.environ),
            manager_key=bytes(multiprocessing.current_process().authkey),
            recursion_limit=sys.getrecursionlimit(),
            default_dtype=torch.get_default_dtype(),
            float_errors={kind: action for kind, action in np.geterr().items() if action not in ("call", "log")},
            log_levels={name: level for name, logger in loggers.items() if (level := getattr(logger, "level", 0))},
            library_settings={
                module: {
                    name: getattr(sys.modules[module], name) for name in names if hasattr(sys.modules[module], name)
                }
                for module, names in _LIBRARY_SETTINGS.items()
                if sys.modules.get(module)
            },
            # A notebook's cells exist only here, and tracebacks quote them.
            cell_sources={
                file: linecache.cache[file]
                for file in source_files
                if len(linecache.cache.get(file, ())) > 1 and not os.path.exists(file)
            },
        )

    def apply(self) -> None:
        sys.path[:], sys.argv[:] = self.path, self.arguments
        if self.folder:
            os.chdir(self.folder)
        importlib.invalidate_caches()
        os.environ.clear()
        os.environ.update(self.environment)
        multiprocessing.current_process().authkey = self.manager_key
        sys.setrecursionlimit(self.recursion_limit)
        torch.set_default_dtype(self.default_dtype)
        np.seterr(**self.float_errors)
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        for module, settings in self.library_settings.items():
            with contextlib.suppress(ImportError):
                vars(importlib.import_module(module)).update(settings)
        linecache.cache.update(self.cell_sources)
