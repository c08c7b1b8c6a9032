"""Only the loader's class changes, and the program must receive the same."""

import functools
import multiprocessing

import pytest
from torch.utils import data

import voxfeed as vf
from tests.loading.programs import PROGRAMS
from tests.loading.test_user_code import assert_same

pytestmark = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="torch cannot fork here")


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::voxfeed.VoxfeedWarning")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_receives_what_it_does_under_torch(program, tmp_path):
    expected = program(functools.partial(data.DataLoader, multiprocessing_context="fork"), tmp_path)
    assert_same(program(functools.partial(vf.DataLoader, multiprocessing_context="fork"), tmp_path), expected)
    if not hasattr(program, "needs_fork"):
        assert_same(program(functools.partial(vf.DataLoader, multiprocessing_context="spawn"), tmp_path), expected)
