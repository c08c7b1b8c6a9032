"""Each private name of another library still does what voxfeed relies on."""

import csv
import ctypes
import functools
import gzip
import io
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from tests.platforms import needs
from voxfeed.util import compat


def test_a_lock_tells_who_holds_it():
    lock, seen = threading.RLock(), []
    with lock:
        other = threading.Thread(target=lambda: seen.append(compat.is_held_by_this_thread(lock)))
        other.start(), other.join()
        assert compat.is_held_by_this_thread(lock) and seen == [False]


def test_the_base_interpreter_is_outside_any_virtual_environment():
    code = "import sys; print(sys.prefix == sys.base_prefix)"
    assert subprocess.check_output([compat.base_interpreter(), "-c", code], text=True) == "True\n"


def test_a_new_csv_parser_has_its_own_limit():
    parser, before = compat.new_csv_parser(), csv.field_size_limit()
    parser.field_size_limit(before + 9)
    assert next(parser.reader(["x" * (before + 1)])) and csv.field_size_limit() == before


def test_cached_functions_are_recognised():
    assert isinstance(functools.lru_cache(2)(abs), compat.LruCached) and not isinstance(abs, compat.LruCached)


def test_the_default_generators_are_those_that_the_modules_draw_from():
    python, numpy = compat.default_generators()
    python.seed(3), numpy.seed(3)
    assert (random.random(), np.random.rand()) == (random.Random(3).random(), np.random.RandomState(3).rand())
    assert compat.bit_generator_of(np.random.RandomState(source := np.random.PCG64())) is source


def test_the_registry_is_the_one_that_default_collate_reads(monkeypatch):
    monkeypatch.setitem(compat.torch_collating().default_collate_fn_map, complex, lambda batch, **_: "seen")
    assert torch.utils.data.default_collate([1j]) == "seen"


class Seeds(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.utils.data.get_worker_info().seed, np.random.rand()


def test_numpy_is_seeded_as_in_a_worker_of_torch():
    ((seed, drawn),) = torch.utils.data.DataLoader(Seeds(), None, num_workers=1)
    assert np.random.RandomState(compat.numpy_seed_of_worker(seed, 0)).rand() == drawn


def test_worker_info_reaches_the_public_function():
    compat.set_worker_info(compat.worker_info(1, 2, 3, "data"))
    info = torch.utils.data.get_worker_info()
    compat.set_worker_info(None)
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "data")


@needs("torch's HashStore")
def test_the_default_store_is_the_groups():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert [compat.default_store().add("count", 2) for _ in range(2)] == [2, 4]
    finally:
        torch.distributed.destroy_process_group()


def test_what_was_compiled_is_found():
    def function(x):
        return x

    module, compiled = torch.nn.ReLU(), torch.compile(function, backend="eager")
    assert compat.uncompiled(torch.compile(module, backend="eager")) is module
    assert compat.uncompiled(compiled) is function and compat.uncompiled(function) is None
    assert compat.is_compiled(compiled) and not compat.is_compiled(torch.compiler.disable(function))


class Marked(torch.Tensor):
    pass


def test_a_subclass_is_rebuilt_around_its_plain_elements():
    tensor = torch.arange(3.0).as_subclass(Marked)
    tensor.mark = 7
    rebuild, arguments = compat.reduce_tensor_subclass(tensor, lambda plain, *_: plain + 1)
    made = rebuild(*arguments)
    assert (type(made), made.mark, made.tolist()) == (Marked, 7, [1, 2, 3])


@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_a_shared_storage_is_found_again(strategy):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        tensor = torch.zeros(4, dtype=torch.uint8).share_memory_()
    finally:
        torch.multiprocessing.set_sharing_strategy(before)
    place = compat.shared_place(tensor.untyped_storage())
    if strategy == "file_system":
        compat.open_shared_by_name(*place).fill_(5)
    else:
        with open(place, "r+b", closefd=False) as file:
            file.seek(0), file.write(bytes([5] * 4))
    assert tensor.tolist() == [5] * 4


def test_a_helper_serves_any_constant():
    twice = compat.numba_helper(lambda n: 2 * n)
    assert numba.njit(lambda: twice(1) + twice(20))() == 42


def plus_one(number):
    return number + 1


def test_a_kernel_comes_from_the_disk_cache_or_not_at_all():
    numba.njit(cache=True)(plus_one).compile((numba.int64,))
    found = compat.numba_cached(numba.njit(cache=True)(plus_one), (numba.int64,))
    assert found.entry_point(2) == 3 if numba.version_info[:2] in compat._KNOWN_NUMBA else found is None


def test_an_intrinsic_returns_a_structure():
    from voxfeed.kernels.jit import dense

    assert numba.njit(lambda values: dense(values[1]).sum())(np.arange(6).reshape(2, 3)) == 12


def test_gzip_is_inflated_into_a_buffer():
    reader, out = compat.gzip_reader(io.BytesIO(gzip.compress(b"voxels")), 1024), bytearray(3)
    assert (reader.seek(3, 0), reader.readinto(out), out) == (3, 3, b"els")


@pytest.mark.skipif(sys.platform != "linux", reason="only the kernels for Linux call them")
def test_the_codecs_export_their_c_functions():
    import imagecodecs

    kind, out = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4), ctypes.create_string_buffer(600)
    data = imagecodecs.zstd_encode(b"voxels" * 100)
    assert kind(compat.codec_function("zstd", "ZSTD_decompress"))(out, 600, data, len(data)) == 600
    assert out.raw == b"voxels" * 100
    data = imagecodecs.blosc_encode(b"labels" * 100)
    assert kind(compat.codec_function("blosc", "blosc_decompress_ctx"))(data, out, 600, 1) == 600
    assert out.raw == b"labels" * 100
    assert compat.codec_function("zstd", "no_such_function") == compat.codec_function("no_such_codec", "a") == 0


def test_threads_get_their_own_hdf5_chunks(tmp_path):
    import h5py

    with open(tmp_path / "a.h5", "w+b") as stream, h5py.File(stream, "w") as file, ThreadPoolExecutor(4) as threads:
        dataset = file.create_dataset("a", data=np.arange(200, dtype="u1").repeat(9), chunks=(9,))
        found = list(threads.map(lambda n: compat.read_hdf5_chunk(dataset, (9 * n,)), range(200)))
    assert found == [(0, bytes([n] * 9)) for n in range(200)]


def test_nd2_tells_where_its_frames_lie(corpus):
    with pytest.importorskip("nd2").ND2File(corpus / "microscopy/cluster.nd2") as file:
        offsets = compat.nd2_frame_offsets(file)
        assert sorted(offsets) == list(range(file.attributes.sequenceCount)) and min(offsets.values()) > 0


def test_albumentations_tells_its_additional_targets():
    transform = pytest.importorskip("albumentations").Compose([], additional_targets={"pet": "image"})
    assert compat.additional_targets(transform) == {"pet": "image"}


def test_no_other_file_reaches_into_a_library():
    sources = {path: path.read_text("utf-8") for path in Path(compat.__file__).parents[1].rglob("*.py")}
    del sources[Path(compat.__file__)]
    own = set(re.findall(r'(?:def |class |^ *|self\.|, |")(_[a-zA-Z]\w*)', "\n".join(sources.values()), re.MULTILINE))
    documented = {"_exit", "_getframe", "_fields", "_replace", "_asdict", "_make"}
    used = {name for text in sources.values() for name in re.findall(r"[\w)\]]\.(_[a-zA-Z]\w*)", text)}
    assert used - own - documented == set()
