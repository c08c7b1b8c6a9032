"""Ray Data, filling a cache and Ray Train, on a local Ray that stays on loopback."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cluster import ray_scenarios
from tests.cluster.ray_scenarios import DEPTHS, patches, ragged, volumes
from tests.loading.distributed.launching import run
from voxfeed.cluster.pieces import pieces

pytestmark = pytest.mark.timeout(450)  # on a busy machine, each Ray worker takes long to start

IMAGES = [np.random.default_rng(depth).random((1, depth, 32, 32), "f4") for depth in DEPTHS]


def offline(home):
    """The environment in which Ray contacts nothing outside this machine."""
    # Without this file Ray asks the clouds' metadata servers where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and do not seek an outward address
        "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    (folder / "data").mkdir()
    for number, image in enumerate(IMAGES):
        np.save(folder / "data" / f"{number}.npy", image[0])
    return folder


@pytest.fixture(scope="module")
def of(folder):
    done = run(["-m", ray_scenarios.__name__, folder], offline(folder))
    assert done.returncode == 0, done.stdout
    found = pickle.loads((folder / "found.pickle").read_bytes())
    return lambda name: found[name] if name in found else pytest.fail(done.stdout)


def assert_same(rows, samples):
    for row, sample in zip(rows, samples, strict=True):
        assert row.keys() == sample.keys()
        for name, value in sample.items():
            np.testing.assert_array_equal(row[name], value, strict=isinstance(value, np.ndarray))


def test_rows_are_the_samples_of_that_seed_and_epoch(of, folder):
    assert_same(of("rows"), [patches(volumes(folder)).sample(index, 3, 1) for index in range(sum(DEPTHS))])


def test_unequal_shapes_and_boxes_survive(of):
    assert_same(of("ragged_rows"), [ragged().sample(index) for index in range(3)])


def test_tasks_follow_volumes_and_know_their_sizes(of):
    tasks = of("tasks")
    counts = {name: [rows for rows, _, _ in tasks[name]] for name in ("patches", "volumes", "merged")}
    assert counts == {"patches": DEPTHS, "volumes": [1] * 4, "merged": [13, 8]}
    for name in counts:
        for _, estimate, actual in tasks[name]:
            assert estimate == pytest.approx(actual, rel=0.1)
    assert tasks["empty"] == 0


def test_a_huge_volume_is_shared_among_tasks(of):
    assert sum(of("tasks")["huge"]) == 200_000
    assert len(of("tasks")["huge"]) == 4


def test_upstream_code_runs_once_a_volume(of):
    assert of("user_code") == (sum(DEPTHS), [0, 1, 2, 3])


def test_filling_survives_a_killed_worker_and_nothing_is_computed_afterwards(of):
    images, calls = of("killed_filling")
    assert calls == [0, 1, 2, 2, 3]
    for image, source in zip(images, IMAGES, strict=True):
        np.testing.assert_array_equal(image, source * 2)


def test_a_filling_that_fails_says_why(of):
    in_code, in_folder = of("failed_filling")
    assert "no such thing" in in_code
    assert "lacks 4 of 4 samples" in in_folder


def test_the_example_learns_under_ray_train_on_two_shards(of):
    assert (of("example")["epoch"], of("example")["steps"]) == (2, 6 * 16 // 4 // 2)
    assert of("example")["loss"] < 0.2


@given(st.lists(st.integers(1, 1000), max_size=30), st.integers(1, 10))
def test_pieces_hold_each_group_once(weights, count):
    found = pieces(np.array(weights), count)
    assert [weight for piece in found for weight in weights[piece]] == weights
    assert len(found) <= count
