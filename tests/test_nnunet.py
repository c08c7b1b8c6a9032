"""The trainers of examples/nnunet_trainer beside the real package. `make nnunet` installs it, and runs these."""

import json
import os
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks import nnunet_tasks

pytest.importorskip("nnunetv2", reason="nnU-Net has an environment of its own: make nnunet")

REGIONS = {"labels": {"background": 0, "whole": [1, 2], "lesion": 2}, "regions_class_order": [1, 2]}
IGNORING = {"labels": {"background": 0, "organ": 1, "lesion": 2, "ignore": 3}}
TASKS = {
    "MR among zeros, with regions": ((40, 44, 44), (1, 1, 1), {"channels": ("T1", "T2"), "body": 0.8} | REGIONS),
    "CT with thick X, and an ignored label": ((44, 48, 12), (1, 1, 5), {"channels": ("CT",)} | IGNORING),
}


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module", params=TASKS)
def task(request, tmp_path_factory):
    folder, (shape, spacing, options) = tmp_path_factory.mktemp("task"), TASKS[request.param]
    nnunet_tasks.write(folder, np.random.default_rng(0), 5, shape, spacing, **options)
    nnunet_tasks.prepare(folder, "3d_fullres", "2d")
    return folder


@pytest.mark.parametrize("configuration", ["3d_fullres", "2d"])
def test_raw_cases_are_the_preprocessed_ones(task, configuration):
    names = [f"case_{number:02}" for number in range(5)]
    raw, stored = (
        nnunet_tasks.trainer(task, name, configuration).cases(names) for name in ("VoxfeedRawTrainer", "VoxfeedTrainer")
    )
    for ours, theirs in zip(raw, stored, strict=True):
        # nnU-Net clips a spline's overshoot to the range of the case, or of the slice.
        assert np.isclose(ours["data"], theirs["data"], atol=1e-3).mean() > 0.8
        assert np.abs(ours["data"] - theirs["data"]).mean() < 0.02
        assert (ours["label"] == theirs["label"].clip(0)).mean() > 0.999


@pytest.mark.parametrize("configuration", ["3d_fullres", "2d"])
def test_batches_are_like_those_of_its_own_loader(task, configuration):
    found = {}
    for name in ("nnUNetTrainer", "VoxfeedTrainer", "VoxfeedRawTrainer"):
        trainer = nnunet_tasks.trainer(task, name, configuration)
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
        np.random.seed(0), torch.manual_seed(0)
        training, validation = trainer.get_dataloaders()
        batches = next(training), next(validation)
        layout = [(array.shape, array.dtype) for batch in batches for array in (batch["data"], *batch["target"])]
        found[name] = layout, nnunet_tasks.statistics(training, 200 // trainer.batch_size + 1)
    layout, theirs = found.pop("nnUNetTrainer")
    for name, (our_layout, ours) in found.items():
        assert our_layout == layout
        for key in theirs:
            error = np.hypot(ours[key].std(), theirs[key].std()) / len(ours[key]) ** 0.5
            assert ours[key].mean() == pytest.approx(theirs[key].mean(), abs=4 * error + 0.01), (name, key)


def test_deep_supervision_targets_are_its_own(task):
    from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform

    trainer = nnunet_tasks.trainer(task, "VoxfeedTrainer")
    targets = next(trainer.get_dataloaders()[0])["target"]
    expected = DownsampleSegForDSTransform(trainer._get_deep_supervision_scales())(segmentation=targets[0][0])
    assert len(targets) > 1 and targets[-1][0].any()
    assert all(torch.equal(ours[0], theirs) for ours, theirs in zip(targets, expected["segmentation"], strict=True))


def test_its_command_trains_and_validates_with_no_preprocessed_copy(tmp_path, monkeypatch):
    nnunet_tasks.write(tmp_path, np.random.default_rng(0), 5, (16, 16, 16), (1, 1, 1))
    nnunet_tasks.prepare(tmp_path)
    (tmp_path / "short").mkdir()
    (tmp_path / "short/short.py").write_text(
        "import voxfeed_trainer\n"
        "class Short(voxfeed_trainer.VoxfeedRawTrainer):\n"
        "    def initialize(self):\n"
        "        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, 3, 1\n"
        "        super().initialize()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(nnunet_tasks.TRAINERS), prepend=os.pathsep)
    monkeypatch.setattr(nnunet_tasks, "TRAINERS", tmp_path / "short")
    nnunet_tasks.run(tmp_path, "train", 1, "3d_fullres", 0, "-tr", "Short", "-device", "cpu")
    (summary,) = tmp_path.glob("results/*/Short*/fold_0/validation/summary.json")
    assert len(json.loads(summary.read_text())["metric_per_case"]) == 1
    assert not list(tmp_path.rglob("*.b2nd"))
