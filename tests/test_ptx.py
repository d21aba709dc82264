"""What nvcc made of the CUDA kernels. CI's build also refuses spills."""

import re
from collections import defaultdict

import pytest

from xfused.backends.native.library import library_path

WIDE = r"\.global(?:\.\w+)*?\.(?:v4\.[bfu]32|v2\.[bfu]64)\b"
# These move a few numbers per token or per column, or gather elements that are not adjacent.
NARROW_BY_DESIGN = {"count", "place", "grouping", "sum_runs", "stage"}


@pytest.fixture(scope="module")
def kernels():
    """Each kernel's PTX, a text per template instance."""
    path = library_path("cuda")
    text = path.read_bytes().decode("latin-1") if path.exists() else ""
    instances = defaultdict(list)
    for name, body in re.findall(
        r"(?s)\.entry \w*?\d([a-z_]+_kernel)\w*\((.*?)(?=\.entry |\0)", text
    ):
        instances[name].append(body)
    if not instances:
        pytest.skip("needs the PTX of a `make build` with nvcc")
    return instances


def most_loads_before_a_store(ptx):
    return max(len(re.findall("ld" + WIDE, run)) for run in ptx.split("st.global"))


def test_no_kernel_uses_local_memory(kernels):
    assert [name for name, texts in kernels.items() if any(".local" in ptx for ptx in texts)] == []


def test_data_moves_in_16_byte_accesses_with_several_in_flight(kernels):
    def is_wide(name, ptx):
        reads_no_data = name == "rotary_tables_kernel"
        return re.search("st" + WIDE, ptx) and (
            reads_no_data or most_loads_before_a_store(ptx) >= 2
        )

    narrow = {
        name for name, texts in kernels.items() if not any(is_wide(name, ptx) for ptx in texts)
    }
    assert narrow == {f"{name}_kernel" for name in NARROW_BY_DESIGN}


def test_no_wide_store_was_split(kernels):
    split = r"st\.global\.v[24]\.[bu]16"
    assert [name for name, texts in kernels.items() if re.search(split, "".join(texts))] == []
