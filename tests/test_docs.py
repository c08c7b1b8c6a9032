"""The manual's snippets run, its links lead somewhere, and it agrees with the code."""

import dataclasses
import functools
import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import voxfeed as vf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*.md")]
SNIPPET = re.compile(r"(<!-- not run: .*? -->\n)?```python\n(.*?)```", re.DOTALL)
DATA_OF_PAGES = {"README.md": ["scroll"], "errors.md": ["scroll", "knees", "frames"]}  # from the examples' generator


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more would only spin beside other tests
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_snippets_run_in_order(page, tmp_path, monkeypatch, one_thread):
    monkeypatch.chdir(tmp_path)
    for kind in DATA_OF_PAGES.get(page.name, []):
        runpy.run_path(str(ROOT / "examples/generated.py"))[kind](tmp_path)
    names = {"__name__": "__main__"}
    for excuse, code in SNIPPET.findall(page.read_text("utf-8")):
        compiled = compile(code, page.name, "exec")
        if not excuse:
            exec(compiled, names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_name_only_what_is_public(page):
    assert set(re.findall(r"\bvf\.([A-Za-z]\w*)", page.read_text("utf-8"))) <= set(vf.__all__)


def first_cells(page):
    """The names in the first column of a page's tables, each with its arguments as written, or with ""."""
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / page).read_text("utf-8"), re.MULTILINE)
    return [found for cell in cells for found in re.findall(r"`([\w.]+)(\(.*?\))?`", cell)]


def resolved(name):
    if name.startswith("voxfeed."):
        module, _, name = name.rpartition(".")
        return getattr(pytest.importorskip(module), name)
    return functools.reduce(getattr, name.removeprefix("vf.").split("."), vf)


def parameters(function):
    """What a caller depends on, without annotations and the order of keyword-only arguments."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    found.sort(key=lambda p: (p.kind, p.name if p.kind == p.KEYWORD_ONLY else ""))
    return {p.name: (place, p.kind, made.get(p.name, p.default)) for place, p in enumerate(found)}


REFERENCE = {name: arguments for name, arguments in first_cells("api.md") if "." in name}
SHARED_WITH_OTHER_MODULES = {"is_random", "fields", "has_unlisted_files"}  # not for users, despite their spelling


def test_the_reference_lists_exactly_the_public_names():
    dataset = vf.Dataset([{"image": vf.open(np.zeros((2, 2)))}])
    instances = {
        vf.Dataset: dataset,
        vf.DataLoader: vf.DataLoader(dataset),
        vf.Boxes: vf.Boxes([]),
        vf.Points: vf.Points([]),
    }
    public = {f"vf.{name}" for name in vf.__all__} | {"voxfeed.cluster.fill_cache"}
    for name in vf.__all__:
        kind = getattr(vf, name)
        if isinstance(kind, type) and not issubclass(kind, Exception):
            members = {*dir(instances.get(kind, kind)), *inspect.get_annotations(kind)} - SHARED_WITH_OTHER_MODULES
            arguments = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
            public |= {f"{name}.{member}" for member in members - arguments if not member.startswith("_")}
    assert set(REFERENCE) == public


def test_the_reference_has_the_signatures_of_the_code():
    never_called = {"vf.Volume", "vf.Reader", "vf.VoxfeedError", "vf.MemoryBudgetError", "vf.VoxfeedWarning"}
    for name, arguments in REFERENCE.items():
        if arguments:
            assert parameters(eval(f"lambda {arguments[1:-1]}: None")) == parameters(resolved(name)), name
        elif name not in never_called:
            owner, _, member = name.partition(".")
            assert not callable(getattr(vf if owner == "vf" else resolved(owner), member, None)), name


def test_the_table_of_transforms_has_the_defaults_of_the_code():
    rows = first_cells("transforms.md")
    assert len(rows) > 20
    for name, arguments in rows:
        actual = parameters(resolved(name))
        written = parameters(eval(f"lambda {re.sub('=(?=[,)])', '=...', arguments)[1:-1]}: None"))
        for argument, (*_, default) in written.items():
            assert argument in actual and default in (..., actual[argument][-1]), f"{name}: {argument}"


def test_the_reference_lists_the_environment_variables():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    listed = {name for name, _ in first_cells("api.md") if name.isupper()}
    assert listed == set(re.findall(r'"(VOXFEED_[A-Z_]+)"', source))


def test_transforms_that_are_called_alike_give_the_values_of_torchio_and_monai(tmp_path):
    import torchio
    from monai import transforms as monai

    path = tmp_path / "scan.nii"
    vf.open(np.random.default_rng(0).random((6, 8, 10), "float32"), affine=np.diag([-1, 2, 3, 1])).save(path)
    ours, for_torchio, for_monai = vf.open(path), torchio.ScalarImage(path), monai.LoadImage(ensure_channel_first=True)
    for step, in_torchio, in_monai in [
        (vf.Reorient(), torchio.ToCanonical(), monai.Orientation("RAS")),
        (vf.Resize((4, 6, 7)), torchio.Resize((7, 6, 4)), monai.Resize((7, 6, 4), mode="trilinear")),
        (vf.CropOrPad((4, 12, 6)), torchio.CropOrPad((6, 12, 4)), monai.ResizeWithPadOrCrop((6, 12, 4))),
        (vf.Normalize(), torchio.ZNormalization(), monai.NormalizeIntensity()),
        (
            vf.Rescale((5, 95)),
            torchio.RescaleIntensity(percentiles=(5, 95)),
            monai.ScaleIntensityRangePercentiles(5, 95, 0, 1, clip=True),
        ),
    ]:
        values = step(ours).read().transpose(0, 3, 2, 1)
        np.testing.assert_allclose(values, in_torchio(for_torchio).data, atol=3e-3)  # its deviation is the sample's
        np.testing.assert_allclose(values, in_monai(for_monai(path)), atol=1e-5)
