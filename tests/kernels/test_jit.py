import os
import shutil
import subprocess
import sys
from pathlib import Path

import voxfeed as vf

SCRIPT = (
    "import numpy as np, voxfeed as vf; print(vf.__file__, vf.Scale(3)(vf.open(np.ones((2, 5), 'u1'))).read().sum())"
)


def test_kernels_run_where_no_folder_can_hold_their_cache(tmp_path):
    """A file in place of each folder stops root too."""
    package = shutil.copytree(Path(vf.__file__).parent, tmp_path / "voxfeed", ignore=lambda *_: ["__pycache__"])
    (blocked := package / "kernels" / "__pycache__").touch()
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{package / '__init__.py'} 30.0\n", "")
    assert not list(tmp_path.rglob("*.nbi"))
