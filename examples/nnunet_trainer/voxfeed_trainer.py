"""nnU-Net, fed by voxfeed. It follows the plans file, and leaves the network, the loss and the schedule as they are.

    export nnUNet_extTrainer=examples/nnunet_trainer

    nnUNetv2_plan_and_preprocess -d 1
    nnUNetv2_train 1 3d_fullres 0 -tr VoxfeedTrainer

    nnUNetv2_plan_and_preprocess -d 1 --no_pp          # plans, but no preprocessed copy
    nnUNetv2_train 1 3d_fullres 0 -tr VoxfeedRawTrainer

VOXFEED_MEMORY is the budget of each of the two loaders. docs/nnunet.md says where the batches differ from nnU-Net's.
"""

import functools
import itertools
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from nnunetv2.paths import nnUNet_raw
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape, determine_do_sep_z_and_axis
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as base
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

import voxfeed as vf

FEWEST_PATCHES = 32  # from a case while it is open


class VoxfeedTrainer(base.nnUNetTrainer):
    """Reads nnU-Net's preprocessed files."""

    def cases(self, names: list[str]) -> vf.Dataset:
        """Each has "data", its "label", and "inside", which is 0 where all channels were."""
        folder = Path(self.preprocessed_dataset_folder)
        files = [{"data": folder / f"{name}.b2nd", "label": folder / f"{name}_seg.b2nd"} for name in names]
        return vf.Dataset(files, volumes=["data"], label_maps=["label"], axes="CZYX").map(
            vf.Copy("label", "inside"), vf.Threshold(-1, keys="inside")
        )

    def get_dataloaders(self) -> tuple[Iterator[dict], Iterator[dict]]:
        if self.is_cascaded:
            raise NotImplementedError("The cascade edits the masks of the stage before. Train it with nnUNetTrainer.")
        training, held_out = self.do_split()
        self.loaders = self.loader(training, self.augmentation()), self.loader(held_out, [])
        return endless(self.loaders[0]), endless(self.loaders[1])

    def on_train_end(self) -> None:
        super().on_train_end()
        for loader in self.loaders:
            loader.close()

    def loader(self, names: list[str], augmentation: list) -> vf.DataLoader:
        plan, labels = self.configuration_manager, self.label_manager
        size = (1, *plan.patch_size)[-3:]
        cases = self.cases(sorted(names)).map(functools.partial(padded, size), lazy=True)
        if labels.has_ignore_label:
            cases = cases.map(vf.Copy("label", "known"), vf.Regions([(-1, *labels.all_labels)], keys="known"))
        patches = cases.patches(
            size,
            per_volume=max(math.ceil(self.num_iterations_per_epoch * self.batch_size / len(names)), FEWEST_PATCHES),
            foreground="label",
            classes=labels.foreground_labels,
            # nnU-Net rounds the share to whole patches of a batch.
            foreground_share=1 - round(self.batch_size * (1 - self.oversample_foreground_percent)) / self.batch_size,
            within="known" if labels.has_ignore_label else None,
            overhang=True,
        ).map(*augmentation)
        if augmentation and any(plan.use_mask_for_norm):
            patches = patches.map(vf.Mask("inside", channels=np.flatnonzero(plan.use_mask_for_norm).tolist()))
        patches = patches.map(vf.MapLabels({-1: 0}, keys="label"))
        if labels.has_regions:
            ignored = [labels.ignore_label] * labels.has_ignore_label
            patches = patches.map(vf.Regions([*labels.foreground_regions, *ignored], keys="label"))
        return vf.DataLoader(
            patches.map(lambda patch: {"data": patch["data"], "label": patch["label"]}, lazy=True),
            self.batch_size,
            shuffle=True,
            drop_last=True,
            shard=False,  # as in nnU-Net, each rank draws from all cases
            memory=os.environ.get("VOXFEED_MEMORY", "2GiB"),
            device=self.device,
            batch_transform=self.with_targets,
        )

    def augmentation(self) -> list:
        rotation, in_plane, _, mirrored = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        letters = "zyx"[-len(self.configuration_manager.patch_size) :]
        axes = "yx" if in_plane else letters
        # nnU-Net draws the inverse of the magnification evenly.
        zooms = [(1 / high, 1 / low) for low, high in itertools.pairwise(np.linspace(0.7, 1.4, 5).tolist())]

        def either_side(step: type, low: float, high: float, p: float, **options: bool) -> vf.OneOf:
            return vf.OneOf([step(ends, per_channel=True, **options) for ends in ((low, 1), (1, high))], p=p)

        steps = [
            vf.RandomAffine(degrees=tuple(np.degrees(rotation).tolist()), axes=axes, p=0.2),
            vf.OneOf([vf.RandomAffine(scale=zoom, axes=axes) for zoom in zooms], p=0.2),
            vf.RandomNoise((0, 0.1), p=0.1),
            vf.RandomBlur((0.5, 1), letters, per_channel=True, p=0.1),
            either_side(vf.RandomBrightness, 0.75, 1.25, p=0.15),
            either_side(vf.RandomContrast, 0.75, 1.25, p=0.15),
            vf.RandomLowResolution((0.5, 1), axes, per_channel=True, p=0.125),
            either_side(vf.RandomGamma, 0.7, 1.5, p=0.1, invert=True, keep_stats=True),
            either_side(vf.RandomGamma, 0.7, 1.5, p=0.3, keep_stats=True),
        ]
        return steps + ([vf.RandomFlip([letters[axis] for axis in mirrored])] if mirrored else [])

    def with_targets(self, batch: dict) -> dict:
        """On the device: the label at each scale of the deep supervision, by the nearest voxel."""
        data, label = batch["data"], batch["label"]
        if len(self.configuration_manager.patch_size) == 2:
            data, label = data[:, :, 0], label[:, :, 0]
        label = label.to(torch.bool if self.label_manager.has_regions else torch.int16)
        if (scales := self._get_deep_supervision_scales()) is None:
            return {"data": data, "target": label}
        steps = [[round(1 / share) for share in scale] for scale in scales]
        windows = [(..., *[slice(step // 2, None, step) for step in each]) for each in steps]
        return {"data": data, "target": [label[window].contiguous() for window in windows]}


class VoxfeedRawTrainer(VoxfeedTrainer):
    """Reads nnUNet_raw, and resamples only the voxels of each patch."""

    @functools.cached_property
    def files(self) -> dict[str, dict]:
        folder = os.path.join(nnUNet_raw, self.plans_manager.dataset_name)
        return get_filenames_of_train_images_and_targets(folder, self.dataset_json)

    def cases(self, names: list[str]) -> vf.Dataset:
        plans = self.plans_manager
        reader = plans.plans["image_reader_writer"]
        if reader not in ("SimpleITKIO", "NibabelIO", "NibabelIOWithReorient"):
            raise NotImplementedError(f"{reader} has its own axes and spacing. Preprocess, and use VoxfeedTrainer.")
        channels = list(range(len(self.configuration_manager.normalization_schemes)))
        files = [dict(enumerate(self.files[name]["images"]), label=self.files[name]["label"]) for name in names]
        return (
            vf.Dataset(files, volumes=channels, label_maps=["label"])
            .map(
                *[vf.Reorient("RAS")] * reader.endswith("Reorient"),
                vf.Transpose(["zyx"[axis] for axis in plans.transpose_forward]),
                vf.Copy("label", "inside"),
                *[vf.Copy(channel, f"copy{channel}") for channel in channels],
                vf.Concat(["inside", *[f"copy{channel}" for channel in channels]], "inside", check=False),
                vf.Argmax(background=True, keys="inside"),
                vf.Threshold(0, keys="inside"),
                vf.CropForeground("inside"),
                *[step for channel in channels for step in self.normalisation(channel)],
                vf.Concat(channels, "data"),
            )
            .map(self.resampled, lazy=True)
        )

    def normalisation(self, channel: int) -> list:
        plan = self.configuration_manager
        seen = self.plans_manager.foreground_intensity_properties_per_channel[str(channel)]
        return {
            "ZScoreNormalization": [vf.Normalize(keep_zeros=bool(plan.use_mask_for_norm[channel]), keys=channel)],
            "CTNormalization": [
                vf.Clip(seen["percentile_00_5"], seen["percentile_99_5"], keys=channel),
                vf.Normalize(seen["mean"], max(seen["std"], 1e-8), keys=channel),
            ],
            "RescaleTo01Normalization": [vf.Rescale(keys=channel)],
            "RGBTo01Normalization": [vf.Scale(1 / 255, keys=channel)],
            "NoNormalization": [vf.Cast("float32", keys=channel)],
        }[plan.normalization_schemes[channel]]

    def resampled(self, case: dict) -> dict:
        plan, image = self.configuration_manager, case["data"]
        spacing = (image.spacing[0], *plan.spacing)[-3:]
        size = compute_new_shape(image.shape[1:], image.spacing, spacing).tolist()
        options = plan.configuration["resampling_fn_data_kwargs"]
        _, thick = determine_do_sep_z_and_axis(options["force_separate_z"], image.spacing, spacing)
        orders = [
            [kwargs["order_z" if axis == thick else "order"] for axis in range(3)]
            for kwargs in (options, plan.configuration["resampling_fn_seg_kwargs"])
        ]
        case = vf.Resize(size, order=orders[0], label_order=orders[1])(case)
        return {key: vf.open(volume, affine=np.eye(4)) for key, volume in case.items()}  # nnU-Net turns in voxels

    def initialize(self) -> None:
        with mock.patch.object(base, "infer_dataset_class", lambda folder: self.raw_cases()):  # it lists the folder
            super().initialize()

    def do_split(self) -> tuple[list[str], list[str]]:
        self.dataset_class = self.raw_cases()
        return super().do_split()

    def raw_cases(self) -> type:
        trainer = self

        class RawCases(nnUNetDatasetBlosc2):
            """For the split, and for the final validation, which preprocesses each case in memory."""

            @staticmethod
            def get_identifiers(folder: str) -> list[str]:
                return list(trainer.files)

            def load_case(self, name: str) -> tuple:
                plan, files = trainer.configuration_manager, trainer.files[name]
                data, label, properties = plan.preprocessor_class(verbose=False).run_case(
                    files["images"], files["label"], trainer.plans_manager, plan, trainer.dataset_json
                )
                return data, label, None, properties

        return RawCases

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        truth = Path(self.preprocessed_dataset_folder_base, "gt_segmentations")
        truth.mkdir(exist_ok=True)
        for name in self.do_split()[1] if self.local_rank == 0 else ():
            shutil.copy(self.files[name]["label"], truth / f"{name}{self.dataset_json['file_ending']}")
        super().perform_actual_validation(save_probabilities)


def padded(size: tuple[int, ...], case: dict) -> dict:
    """nnU-Net pads a small case on both sides."""
    return vf.CropOrPad(np.maximum(case["data"].shape[1:], size))(case)


def endless(loader: vf.DataLoader) -> Iterator[dict]:
    while True:
        yield from loader
