"""The manual's examples run, its links lead somewhere, and its matrix is the registry's."""

import re

import pytest

import xfused
from tests.targets import ROOT, kernels_restored
from xfused import registry
from xfused.cli import matrix

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_examples_run(page):
    namespace = {"__name__": "example"}
    with kernels_restored():
        for example in examples_in(page):
            exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_every_public_name_is_in_the_api_page():
    text = (ROOT / "docs/api.md").read_text()
    public = set(xfused.__all__) - {"backends", "integrations"}
    short = [name.replace("fused_elementwise", "") for name in public]
    assert [name for name in short if name not in text] == []


def test_the_matrix_is_current():
    if registry.load_backend("cuda").failure:
        pytest.skip("the page shows a build with CUDA")
    page = (ROOT / "docs/coverage.md").read_text()
    assert matrix.markdown_table(xfused.coverage()) + "\n" in page, "run `make docs`"
