"""join, filter, split, +, encode_classes and consecutive."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import voxfeed as vf
from tests.datasets.folders import marks, samples, values, write_images, write_text
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.datasets.stages.selection import ConcatStage, SubsetStage

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")


def records(**columns):
    return vf.Dataset([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])


@pytest.mark.parametrize("own", [7, "7", "7.0", "00007", 7.0, np.int16(7)])
@pytest.mark.parametrize("theirs", [7, "7", "7.0", "00007", 7.0])
def test_spellings_of_an_id_match(own, theirs):
    assert values(records(id=[own]).join({"id": [theirs, 70], "v": [1, 2]}, on="id"), "v") == [1]


def test_long_ids_stay_apart():
    ids = ["9007199254740993", "9007199254740992"]
    assert values(records(id=ids).join({"id": [int(ids[1]), int(ids[0])], "v": [1, 2]}, on="id"), "v") == [2, 1]


def test_join_on_several_fields_and_other_names_leaves_the_items_alone():
    items = [{"id": 1, "side": "L"}, {"id": 1, "side": "R"}]
    table = {"Patient ID": [1, 1], "SIDE": ["R", "L"], "v": [5, 6]}
    assert values(vf.Dataset(items).join(table, on={"id": "patient_id", "side": "side"}), "v") == [6, 5]
    assert items == [{"id": 1, "side": "L"}, {"id": 1, "side": "R"}]


def test_missing_and_doubled_rows_are_listed_together(tmp_path):
    table = write_text(tmp_path / "t.csv", "id,v\n1,0\n2,0\n002,1\n9,0\n9,0\n")
    with pytest.raises(vf.VoxfeedError, match=r"2 samples: id=3; id=4.*id='9'.*\n.*1 sample: id=2 \(line 3, line 4\)"):
        records(id=[1, 2, 3, 4]).join(table, on="id")


def test_an_empty_id_matches_nothing():
    with pytest.raises(vf.VoxfeedError, match="no row for 1 sample"):
        records(id=[None]).join({"id": [None], "v": [1]}, on="id")


def test_unknown_fields_and_columns_are_listed_together():
    with pytest.raises(vf.VoxfeedError, match=r"no field 'sides'.*\n.*no column 'id'"):
        records(id=[1], side=[1]).join({"name": [1], "sides": [1]}, on=["id", "sides"])


def test_a_column_never_replaces_a_field():
    assert values(records(id=[1], day=["03"]).join({"id": [1], "Day": [3]}, on="id"), "day") == ["03"]
    with pytest.raises(vf.VoxfeedError, match="would replace the field day='03'"):
        records(id=[1], day=["03"]).join({"id": [1], "Day": [4]}, on="id")


def test_filter_names_the_record_on_which_it_fails():
    assert values(records(id=[1, 2, 3]).filter(lambda record: record["id"] != 2), "id") == [1, 3]
    with pytest.raises(KeyError, match=r"sample 0 \(id=1\)"):
        records(id=[1]).filter(lambda record: record["age"])


@given(st.integers(3, 60), st.sampled_from([(0.8, 0.1, 0.1), (0.5, 0.5), (1 / 3, 2 / 3), (0.7, 0, 0.3)]))
def test_a_split_holds_every_sample_once_in_order(count, fractions):
    parts = [values(part, "id") for part in records(id=range(count)).split(fractions)]
    assert sorted(id for part in parts for id in part) == list(range(count))
    for part, fraction in zip(parts, fractions, strict=True):
        assert part == sorted(part)
        assert bool(part) == bool(fraction)
        assert abs(len(part) - fraction * count) < (1 if count >= 10 else 2)


def test_a_split_depends_on_its_seed_alone():
    dataset = records(id=range(100), patient=[number // 3 for number in range(100)])
    for by in (None, "patient"):
        first, again, other = (values(dataset.split(0.8, by=by, seed=seed)[1], "id") for seed in (1, 1, 2))
        assert first == again != other


def test_a_stratified_split_gives_each_class_its_share():
    dataset = records(label=["a"] * 70 + ["b"] * 20 + ["c"] * 10)
    for seed in range(5):
        _, test = dataset.split(0.8, stratify="label", seed=seed)
        assert collections.Counter(values(test, "label")) == {"a": 14, "b": 4, "c": 2}


@pytest.mark.parametrize("seed", range(4))
def test_uneven_patients_stay_whole_and_classes_stay_even(seed):
    rng = np.random.default_rng(seed)
    patients = rng.permutation(np.repeat(np.arange(60), rng.integers(1, 12, 60)))
    labels = np.where(rng.random(len(patients)) < 0.8, patients % 3, 0)
    dataset = records(patient=patients.tolist(), label=labels.tolist())
    parts = dataset.split((0.6, 0.2, 0.2), by="patient", stratify="label", seed=seed)
    assert sum(len(set(values(part, "patient"))) for part in parts) == 60
    for part, fraction in zip(parts, (0.6, 0.2, 0.2), strict=True):
        assert np.abs(np.bincount(values(part, "label")) - fraction * np.bincount(labels)).max() <= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fractions": (0.8, 0.1)}, "add up to 1"),
        ({"fractions": 80}, "add up to 1"),
        ({"fractions": 0.5, "by": "site"}, "2 parts from 1 distinct value"),
        ({"fractions": 0.5, "by": "patients"}, "Did you mean 'patient'"),
        ({"fractions": 0.5, "stratify": "patient"}, "empty in 1 sample: sample 1"),
    ],
)
def test_a_bad_split_is_refused(arguments, message):
    with pytest.raises(vf.VoxfeedError, match=message):
        records(patient=[1, None], site=["a", "a"]).split(**arguments)


def test_classes_are_sorted_or_as_given():
    dataset = records(label=["dog", "cat", "dog"])
    encoded, given_order = dataset.encode_classes("label"), dataset.encode_classes("label", ["dog", "emu", "cat"])
    assert (encoded.classes, values(encoded, "label")) == (["cat", "dog"], [1, 0, 1])
    assert (given_order.classes, values(given_order, "label")) == (["dog", "emu", "cat"], [0, 2, 0])
    assert type(encoded.sample(0)["label"]) is int
    assert values(records(label=["2", "0"]).encode_classes("label", range(5)), "label") == [2, 0]


@pytest.mark.parametrize("name", ["Side", "side", "SIDE"])
def test_both_names_of_a_column_are_encoded(name):
    dataset = records(id=[1, 2]).join({"id": [1, 2], "Side": ["R", "L"]}, on="id").encode_classes(name)
    assert dataset.sample(0) == {"id": 1, "Side": 1, "side": 1}


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (["a", None, "", float("nan")], None, "empty in 3 samples: sample 1.*; sample 2.*; sample 3"),
        (["a", "b"], ["a"], "'b' in sample 1"),
        (["a", 1], None, "not a mix"),
        (["a"], ["a", "a"], "each class once"),
    ],
)
def test_bad_classes_are_refused(labels, classes, message):
    with pytest.raises(vf.VoxfeedError, match=message):
        records(label=labels).encode_classes("label", classes)


def test_classes_that_differ_only_in_case_are_reported():
    with pytest.warns(vf.VoxfeedWarning, match="'Cat' and 'cat'"):
        records(label=["cat", "Cat"]).encode_classes("label")


def test_a_sum_refuses_two_numberings_of_the_classes():
    pets, dogs = records(label=["cat", "dog"]).encode_classes("label"), records(label=["dog"])
    with pytest.raises(vf.VoxfeedError, match="number the classes of 'label' differently"):
        pets + dogs.encode_classes("label")
    assert values(pets + dogs.encode_classes("label", pets.classes), "label") == [0, 1, 1]


def test_items_that_are_no_dicts_can_be_filtered_and_split():
    pairs = vf.Dataset([(number, "a") for number in range(5)]).filter(lambda item: item[0] > 0)
    assert [len(part) for part in pairs.split(0.75)] == [3, 1]
    with pytest.raises(vf.VoxfeedError, match="no field 'id'"):
        pairs.split(0.5, by="id")


def test_each_term_of_a_sum_draws_afresh():
    one = records(id=[1]).map(lambda sample, rng: {**sample, "drawn": rng.random()})
    for total in (one + one + one + one, (one + one) + (one + one), one + (one + (one + one))):
        assert len(set(values(total, "drawn"))) == 4
    assert values((records(id=[1, 2]) + records(id=[3])).filter(lambda record: record["id"] > 1), "id") == [2, 3]


class Groups(Stage):
    def __init__(self, starts, length):
        self.starts, self.length, self.opened = starts, length, []

    def __len__(self):
        return self.length

    def make(self, index, draw, runner):
        return index, draw

    def group_starts(self):
        return self.starts and np.array(self.starts)

    def open_group(self, index, draw, runner):
        self.opened.append((index, draw))


def test_subsets_and_sums_keep_their_groups():
    grouped, alone = Groups([0, 3, 3, 5, 9], 9), Groups(None, 2)
    subset = SubsetStage(grouped, [1, 2, 5, 8])
    total = ConcatStage(alone, subset)
    assert subset.group_starts().tolist() == [0, 2, 4]
    assert total.group_starts().tolist() == [0, 1, 2, 4, 6]
    assert SubsetStage(grouped, []).group_starts().tolist() == [0]
    assert ConcatStage(alone, alone).group_starts() is None
    total.open_group(4, SeedKey(1, 2), None)
    assert grouped.opened == [total.make(4, SeedKey(1, 2), None)]
    assert grouped.opened[0][0] == 5


def test_pairs_never_cross_a_day_or_a_sensor_and_10_follows_9(tmp_path):
    frames = ["d1/1/9", "d1/1/10", "d1/1/11", "d1/01/1", "d1/01/2", "d2/1/1", "d2/1/2"]
    write_images(tmp_path, *(f"data/{frame}.tif" for frame in frames))
    for number, frame in enumerate(frames):
        write_text(tmp_path / f"labels/{frame}.csv", f"x1,y1,x2,y2,n\n0,0,1,1,{number}\n" if number != 1 else "")
    patterns = {"image": "data/{day}/{sensor}/{frame}.tif", "boxes": "labels/{day}/{sensor}/{frame}.csv"}
    pairs = vf.from_files(patterns, root=tmp_path).consecutive(2, by=["day", "sensor"], order="frame")
    assert sorted(marks(pairs)) == [[0, 1], [1, 2], [3, 4], [5, 6]]
    assert sorted(each.tolist() for each in values(pairs, "boxes_n")) == [[0], [2], [3, 4], [5, 6]]
    sample = pairs.filter(lambda record: "9" in record["frame"]).sample(0)
    assert (sample["day"], sample["sensor"], sample["frame"]) == ("d1", "1", ["9", "10"])


def test_a_dataset_prints_its_steps(tmp_path):
    write_images(tmp_path, "1.tif", "2.tif", "3.tif")
    dataset = vf.from_files({"image": "{id}.tif"}, root=tmp_path).join({"id": [1, 2, 3], "v": [4, 5, 6]}, on="id")
    printed = repr(dataset.encode_classes("v").consecutive(2).split(0.5)[0])
    steps = "from_files(['image']).join(['v']).encode_classes('v').consecutive(2).subset(1 of 2)"
    assert printed == f"<Dataset, 1 sample: {steps}>"
    grid = dataset.grid(2)
    assert "not counted yet" in repr(grid)
    assert len(grid) == 18
    assert "18 samples" in repr(grid)


def test_runs_follow_the_order_field_or_else_the_dataset():
    dataset = records(time=[0.5, -2, 0.25, 10])
    assert values(dataset.consecutive(3, order="time"), "time") == [[-2, 0.25, 0.5], [0.25, 0.5, 10]]
    assert values(dataset.consecutive(3), "time") == [[0.5, -2, 0.25], [-2, 0.25, 10]]


def test_a_group_too_short_for_a_run_is_reported():
    with pytest.warns(vf.VoxfeedWarning, match="left out 1 group.*day='b'"):
        runs = records(day=["a", "b", "a"], t=[1, 2, 3]).consecutive(2, by="day")
    assert samples(runs) == [{"day": "a", "t": [1, 3]}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "1 or more"),
        ({"n": 3}, "largest group has 2"),
        ({"n": 2, "order": "frame"}, "the same frame"),
        ({"n": 2, "order": "day"}, "do not sort by time"),
    ],
)
def test_bad_runs_are_refused(arguments, message):
    with pytest.raises(vf.VoxfeedError, match=message):
        records(frame=[1, 1], day=["31.01.2024", "01.02.2024"]).consecutive(**arguments)


@pytest.mark.parametrize(
    "times", [["1.25", "1.5", "10"], ["-2", "-1", "0"], ["-1", "-2", "-10"], ["May 9", "May 10", "May 11"]]
)
def test_neighbours_follow_the_value_of_numbers_in_text(times):
    dataset = vf.Dataset([{"time": time} for time in reversed(times)])
    assert dataset.consecutive(3, order="time").sample(0)["time"] == times


@pytest.mark.parametrize(
    "times",
    [["31.01.2024", "01.02.2024"], ["1/31/24", "2/1/24"], ["Jan 31, 2024", "Feb 1, 2024"], ["9:30 AM", "1:00 PM"]],
)
def test_dates_that_do_not_sort_by_time_are_refused(times):
    with pytest.raises(vf.VoxfeedError, match="do not sort by time"):
        vf.Dataset([{"time": time} for time in times]).consecutive(2, order="time")


@pytest.mark.parametrize("shape", [(2, 2), (3, 2, 2)])
def test_samples_that_are_gathered_do_not_share_a_reused_array(shape):
    buffer = np.zeros(shape, np.float32)

    def refill(sample):
        buffer[...] = sample["n"]
        return {"image": buffer, "corner": buffer.ravel()[:1]}

    made = vf.Dataset([{"n": n} for n in range(3)]).map(refill, volumes=["image"]).map(vf.Scale(2))
    pair = made.consecutive(2).sample(1)
    np.testing.assert_array_equal(pair["image"], [np.full(shape, 2), np.full(shape, 4)])
    np.testing.assert_array_equal(pair["corner"], [[1], [2]])
    first = made.map_batch(lambda batch: batch).sample(0)
    assert first["image"].shape == (1, *shape) and not first["image"].any() and not first["corner"].any()


@pytest.mark.parametrize("other", ["Big Cat", "big cat.", "big\N{NO-BREAK SPACE}cat", "big \uff43\uff41\uff54"])
def test_classes_that_differ_only_in_spelling_stay_apart_with_a_warning(other):
    with pytest.warns(vf.VoxfeedWarning, match="are two classes"):
        assert len(records(label=["big cat", "dog", other]).encode_classes("label").classes) == 3
