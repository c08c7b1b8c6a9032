"""What the tests do on a local Ray, as a program of its own, which keeps its settings and threads out of pytest."""

import os
import pickle
import runpy
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import ray

import voxfeed as vf
from voxfeed.cluster import fill_cache, reading
from voxfeed.datasets.stage import SeedKey

DEPTHS = [4, 9, 2, 6]


def volumes(folder):
    return vf.from_files({"image": "{id}.npy"}, root=folder / "data")


def patches(dataset):
    return dataset.patches((2, 8, 8), lambda record: DEPTHS[int(record["id"])]).map(vf.RandomFlip())


def logged(log, dies_on=None):
    """A function that notes each call in a file, and whose worker is killed the first time that it meets `dies_on`."""

    def double(sample):
        with open(log, "a+") as stream:
            stream.seek(0)
            is_first = str(sample["id"]) not in stream.read().split()
            print(sample["id"], file=stream)
        if is_first and int(sample["id"]) == dies_on:
            os.kill(os.getpid(), signal.SIGKILL)
        return {**sample, "image": sample["image"] * 2}

    return double


def calls(log):
    return sorted(map(int, Path(log).read_text().split()))


def tasks_of(dataset, parallelism=200):
    tasks = reading.VoxfeedDatasource(dataset._stage, SeedKey(0, 0)).get_read_tasks(parallelism)
    return [(task.metadata.num_rows, task.metadata.size_bytes, sum(block.nbytes for block in task())) for task in tasks]


def rows(folder):
    return patches(volumes(folder)).to_ray(seed=3, epoch=1).take_all()


def ragged():
    boxes = [vf.Boxes(np.tile([0, 0, 2, 3], (count, 1)), kind=np.arange(count)) for count in (2, 0, 1)]
    return vf.Dataset([{"image": vf.open(np.ones((4, 5 + n), "u2")), "boxes": b, "n": n} for n, b in enumerate(boxes)])


def ragged_rows(folder):
    return ragged().to_ray().take_all()


def tasks(folder):
    found = {"patches": tasks_of(patches(volumes(folder))), "volumes": tasks_of(volumes(folder))}
    found["merged"] = tasks_of(patches(volumes(folder)), 2)
    huge = volumes(folder).filter(lambda record: int(record["id"]) == 0).patches((2, 32, 32), 200_000)
    split = reading.VoxfeedDatasource(huge._stage, SeedKey(0, 0)).get_read_tasks(200)
    return {
        **found,
        "huge": [task.metadata.num_rows for task in split],
        "empty": volumes(folder).filter(lambda _: 0).to_ray().count(),
    }


def user_code(folder):
    log = str(folder / "reading.log")
    dataset = patches(volumes(folder).map(logged(log))).to_ray()
    os.remove(log)  # one call has shown the size of a sample
    return len(dataset.take_all()), calls(log)


def killed_filling(folder):
    log = str(folder / "filling.log")
    dataset = volumes(folder).map(logged(log, dies_on=2)).cache(folder / "cache", version=1)
    fill_cache(fill_cache(dataset))
    images = [batch["image"][0].numpy() for batch in vf.DataLoader(dataset, num_workers=0)]
    return images, calls(log)


def failed_filling(folder):
    def fail(sample):
        raise KeyError("no such thing")

    errors = []
    (folder / "file").touch()
    for dataset in (
        volumes(folder).map(fail).cache(folder / "cache", version=1),
        volumes(folder).cache(folder / "file" / "x"),
    ):
        try:
            fill_cache(dataset)
        except (KeyError, vf.VoxfeedError) as error:
            errors.append(str(error))
    return errors


def example(folder):
    return runpy.run_path("examples/ray_train.py")["main"](folder / "example")


def main(folder):
    found = {}
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short, since it holds sockets
        ray.init(
            address="local",
            num_cpus=2,
            include_dashboard=False,
            object_store_memory=200 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
        )
        ray.data.DataContext.get_current().execution_options.preserve_order = True
        for scenario in rows, ragged_rows, tasks, user_code, killed_filling, failed_filling, example:
            try:
                found[scenario.__name__] = scenario(folder)
            except Exception:
                traceback.print_exc()
        ray.shutdown()
    (folder / "found.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
