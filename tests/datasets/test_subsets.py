"""Folds, chosen samples, torch's wrappers, and the warnings for choices that cannot be meant."""

import pickle
from collections import Counter

import numpy as np
import pydicom
import pytest
import torch
from sklearn.model_selection import StratifiedKFold
from torch.utils.data import ConcatDataset, Subset, random_split

import voxfeed as vf
from voxfeed.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")


def numbers(dataset):
    return [record["n"] for record in dataset.records()]


def scans(count=4, first=0):
    items = [{"image": np.full((8, 16, 16), n, "u1"), "n": n} for n in range(first, first + count)]
    return vf.Dataset(items, volumes="image")


@pytest.mark.parametrize("seed", range(8))
def test_folds_hold_each_sample_out_once_and_are_as_even_as_scikit_learn_s(seed):
    rng = np.random.default_rng(seed)
    k, grades = int(rng.integers(2, 7)), rng.permutation(np.repeat(range(3), rng.integers(7, 30, 3)))
    dataset = vf.Dataset([{"n": n, "grade": grade} for n, grade in enumerate(grades.tolist())])
    folds = dataset.folds(k, stratify="grade", seed=seed)
    assert sorted(n for _, held_out in folds for n in numbers(held_out)) == list(range(len(grades)))
    assert all(sorted(numbers(train + held_out)) == list(range(len(grades))) for train, held_out in folds)
    ours = [np.bincount(grades[numbers(held_out)]) for _, held_out in folds]
    theirs = [np.bincount(grades[held_out]) for _, held_out in StratifiedKFold(k).split(grades, grades)]
    np.testing.assert_array_equal(np.sort(ours, axis=0), np.sort(theirs, axis=0))
    assert np.ptp(np.sum(ours, axis=1)) <= 1
    again, other = (dataset.folds(k, stratify="grade", seed=each)[0][1] for each in (seed, seed + 1))
    assert numbers(again) == numbers(folds[0][1]) != numbers(other)


@pytest.mark.parametrize("k", [5, 40])
def test_folds_keep_a_patient_together(k):
    patients = np.repeat(range(40), np.random.default_rng(0).integers(1, 9, 40))
    dataset = vf.Dataset([{"n": patient} for patient in patients.tolist()])
    folds = dataset.folds(k, by="n")
    assert len(folds) == k and all(len(held) and not set(numbers(train)) & set(numbers(held)) for train, held in folds)
    assert k == 40 or np.ptp([len(held_out) for _, held_out in folds]) <= 1


@pytest.mark.parametrize(
    "indices",
    [
        [3, 0, -1],
        range(1, 4),
        np.array([2, 1], "u1"),
        torch.tensor([1, 1]),
        np.s_[::-2],
        [True, False, False, True],
        [],
    ],
)
def test_select_indexes_as_numpy_does(indices):
    selected = scans().select(indices)
    assert numbers(selected) == [int(s["image"].max()) for s in selected] == np.arange(4)[indices].tolist()


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda d: d.select([4]), "no sample 4"),
        (lambda d: d.select(2), "whole numbers"),
        (lambda d: d.select([0.5]), "whole numbers"),
        (lambda d: d.select("n"), "whole numbers"),
        (lambda d: d.select([True]), "one for each"),
        (lambda d: d.folds(1), "2 or more"),
        (lambda d: d.folds(5), "5 parts from 4 samples"),
        (lambda d: d.folds(2, by="m"), "folds: .*'m'"),
    ],
)
def test_bad_choices_are_refused(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt(scans())


def test_records_are_copies():
    dataset = vf.Dataset([{"n": 1}])
    dataset.records()[0]["n"] = 2
    assert dataset.records() == [{"n": 1}]


def test_a_sample_that_is_selected_twice_is_drawn_twice():
    noisy = scans().map(vf.RandomNoise())
    first, second, third = (noisy.select([1, 1, 1]).sample(index)["image"] for index in range(3))
    np.testing.assert_array_equal(first, noisy.sample(1)["image"])
    assert len({each.tobytes() for each in (first, second, third)}) == 3


def counting(dataset, calls):
    return dataset.map(lambda sample: calls.append(sample["n"]) or sample).patches(4, 10)


WRAPPERS = {
    "subset": lambda a, b: Subset(a, range(5, 35)),
    "concat": lambda a, b: ConcatDataset([a, b, Subset(a, [])]),
    "random_split": lambda a, b: random_split(ConcatDataset([a, b]), [0.8, 0.2], torch.Generator().manual_seed(0))[0],
    "nested": lambda a, b: ConcatDataset([Subset(Subset(a, range(39, -1, -1)), [0, 11, 1, 12, 1]), b]),
    "select": lambda a, b: a.select(np.random.default_rng(0).permutation(40)).map(vf.RandomFlip()),
}


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrappers_share_a_volume_s_work(wrap):
    calls = []
    wrapped = WRAPPERS[wrap](counting(scans(), calls), counting(scans(2, 4), calls))
    expected = [wrapped[index]["n"] for index in range(len(wrapped))]
    calls.clear()
    with vf.DataLoader(wrapped, batch_size=4, shuffle=True, num_workers=0) as loader:
        assert loader.dataset is wrapped
        assert Counter(n for batch in loader for n in batch["image"][:, 0, 0, 0, 0].tolist()) == Counter(expected)
    assert sorted(calls) == sorted(set(expected))
    with vf.DataLoader(wrapped, batch_size=4, num_workers=0) as loader:
        assert [n for batch in loader for n in batch["n"].tolist()] == expected


def test_changed_indices_and_subclasses_act_as_under_torch():
    class Doubling(Subset):
        def __getitem__(self, index):
            return {"n": 2 * super().__getitem__(index)["n"]}

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    subset = Subset(scans().patches(4, 2), [0, 2])
    loader = vf.DataLoader(subset, num_workers=1)
    for change in (lambda: None, lambda: subset.indices.append(7), subset.indices.reverse):
        change()
        assert len(loader) == len(subset) and [int(batch["n"]) for batch in loader] == [i // 2 for i in subset.indices]
    loader.close()
    assert [int(batch["n"]) for batch in vf.DataLoader(Doubling(scans(), [3, 1]), num_workers=0)] == [6, 2]


def test_a_state_of_version_1_resumes_a_subset_in_its_order():
    class Opaque(Subset):
        pass

    patches = scans().patches(4, 5)
    before, loader = (vf.DataLoader(kind(patches, range(18)), 2, True, num_workers=0) for kind in (Opaque, Subset))
    state = before.state_dict() | {"version": 1, "batch": 3}
    before.load_state_dict(state)
    loader.load_state_dict(state)
    copy, rest = pickle.loads(pickle.dumps(loader)), [batch["corner"].tolist() for batch in before]
    assert len(rest) == 6 and [b["corner"].tolist() for b in loader] == [b["corner"].tolist() for b in copy] == rest


@pytest.mark.parametrize("part", [lambda d, **by: d.split(0.5, **by), lambda d, **by: d.folds(2, **by)])
@pytest.mark.parametrize(
    "cut",
    [
        lambda d: d.patches(4, 10),
        lambda d: d.grid(8).map(vf.RandomFlip()),
        lambda d: d.slices().patches(4, 1),
        lambda d: (scans(1, 9) + d.slices()).filter(lambda record: record["n"]),
    ],
)
def test_one_volume_on_both_sides_gets_one_warning(part, cut):
    with pytest.warns(vf.VoxfeedWarning, match="one volume.*by=") as caught:
        part(cut(scans()))
    assert len(caught) == 1
    part(cut(scans()), by="n")
    part(scans().patches(4, 1) + scans().patches(4, 1))


def test_a_class_that_no_volume_has_gets_one_warning():
    masks = [{"label": np.full((8, 8, 8), n, "u1"), "boxes": vf.Boxes([[0, 0, 4, 4]], label=[n])} for n in (1, 0, 3)]
    dataset = vf.Dataset(masks, label_maps="label")
    for field in ("label", "boxes"):
        list(dataset.patches(4, 2, foreground=field, classes={1: 1, 3: 1, 5: 0}))
        with pytest.warns(vf.VoxfeedWarning, match=r"names \[2\].*no volume") as caught:
            loader = vf.DataLoader(dataset.patches(4, 2, foreground=field, classes=[1, 2, 3]), num_workers=0)
            list(loader), list(loader)
        assert len(caught) == 1


def dicom_slices(folder, places):
    for name, place in enumerate(places):
        scan = pydicom.dcmread(pydicom.examples.get_path("ct"))
        scan.ImagePositionPatient, scan.SOPInstanceUID = [0, 0, 5.0 * place], f"1.2.3.{name}"
        scan.save_as(folder / f"{name}.dcm")
    return vf.from_files({"image": "{name}.dcm"}, root=folder)


def test_runs_of_dicom_slices_point_to_slices(tmp_path):
    with pytest.raises(UsageError, match=r"\.slices\(context=1\)"):
        dicom_slices(tmp_path, [2, 0, 3, 1]).consecutive(3).sample(0)
    assert dicom_slices(tmp_path, [1, 1, 1, 1]).consecutive(3).sample(0)["image"].shape == (3, 128, 128)
