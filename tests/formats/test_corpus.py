"""Public files as instruments wrote them, against values that other libraries agree on."""

import json
import re
from pathlib import Path

import nibabel
import numpy as np
import pytest

import voxfeed as vf
from voxfeed.errors import ReadError

CASES_FILE = Path(__file__).resolve().parents[3] / "shared" / "corpus" / "cases.json"
# Without the corpus, one empty case reaches the fixture, which skips and says why.
CASES = json.loads(CASES_FILE.read_text()) if CASES_FILE.exists() else [{"path": "absent"}]
REFUSALS = {
    "dicom/ct_uneven_spacing": ["uneven", r"1[45]\.dcm", "allow_uneven"],
    "dicom/ct_missing_slice": ["missing", "10", "allow_uneven"],
    "dicom/two_series": ["MR", "PT", "35", "48", "series="],
    "dicom/mr_two_orientations": ["orientation"],
    "dicom/dicomdir_tree": ["series="],
    "hdf5/sample_ovule.h5": ["raw", "label", "key="],
}


def check_values(volume, case):
    assert list(volume.shape) == case["shape"]
    values = volume.read()
    tolerance = 1e-6 if values.dtype.kind == "f" else 0
    largest = max(abs(case["min"]), abs(case["max"]))
    assert np.nansum(values, dtype=np.float64) == pytest.approx(case["sum"], rel=tolerance, abs=0)
    found = [np.nanmin(values), np.nanmax(values), *(volume[tuple(index)] for index, _ in case["probes"])]
    listed = [case["min"], case["max"], *(value for _, value in case["probes"])]
    np.testing.assert_allclose(np.array(found, float), np.array(listed, float), rtol=0, atol=tolerance * largest)
    if case["spacing"]:
        assert volume.spacing == pytest.approx(case["spacing"], rel=1e-4)


@pytest.mark.filterwarnings("ignore::voxfeed.errors.VoxfeedWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["path"])
def test_case(corpus, case):
    path = corpus / case["path"]
    if case["expect"] == "array":
        check_values(vf.open(path), case)
        return
    with pytest.raises(ReadError) as refusal:
        vf.open(path)
    if isinstance(refusal.value.__cause__, ModuleNotFoundError):
        raise refusal.value
    for words in [re.escape(path.name), *REFUSALS[case["path"]]]:
        refusal.match(f"(?i){words}")
    for key, dataset in case.get("datasets", {}).items():
        check_values(vf.open(path, key=key), dataset)


def test_nifti_affines_are_nibabels(corpus):
    paths = [corpus / case["path"] for case in CASES if case["path"].startswith("nifti/")]
    assert paths
    for path in paths:
        np.testing.assert_allclose(vf.open(path).affine, nibabel.load(path).affine)
