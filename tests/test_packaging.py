"""Every way to install xfused gives one that works outside the checkout. See `make test-package`.

XFUSED_TEST_ISA limits every build to one instruction set, for a quicker run.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.environments import Environment, run
from tests.targets import ROOT

pytestmark = pytest.mark.package

OLDEST_TORCH = Path(os.environ.get("XFUSED_TEST_OLDEST_TORCH", ROOT / ".venv-xla"))
STALE = ("libxfused_cuda.so", "libxfused_cpu_stale.so")
HAS_NVCC = shutil.which("nvcc") is not None


def build_settings(*, nvcc, everything=False):
    """One build has every instruction set and GPU architecture; the others only need some."""
    isa = os.environ.get("XFUSED_TEST_ISA", "")
    defines = {"XFUSED_INSTRUCTION_SETS": isa if everything else isa or "baseline"}
    settings = {"SKBUILD_BUILD_DIR": "build/wheel"}
    if isa or not everything:
        settings["CUDAARCHS"] = "90-real"
    if not nvcc:
        settings["CUDACXX"] = "absent-nvcc"
    if shutil.which("ccache"):
        defines |= {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("CXX", "CUDA")}
        settings |= {"CCACHE_BASEDIR": tempfile.gettempdir(), "CCACHE_NOHASHDIR": "1"}
    return settings | {"CMAKE_ARGS": " ".join(f"-D{key}={value}" for key, value in defines.items())}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a repository of its own, with libraries left by an earlier build."""
    folder = tmp_path_factory.mktemp("checkout")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for name in STALE:
        (folder / "xfused" / name).write_text("stale")
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run("git", *author, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(checkout):
    """An sdist, and the wheel that it builds."""
    run(sys.executable, "-m", "build", cwd=checkout, **build_settings(nvcc=True, everything=True))
    (sdist,), (wheel,) = (checkout.glob(f"dist/*.{kind}") for kind in ("tar.gz", "whl"))
    return {"sdist": sdist, "wheel": wheel}


@pytest.fixture(scope="module")
def requirements(dist):
    return next(metadata.distributions(name="xfused", path=[str(dist["wheel"])])).requires


def assert_works(environment, *, nvcc):
    demo = environment.xfused("demo")
    assert "speed-up" in demo.stdout and "Warning" not in demo.stderr
    cells = json.loads(environment.xfused("coverage", "--format", "json").stdout)
    rope = {c["device"]: c for c in cells if (c["op"], c["dtype"]) == ("fused_rope", "bfloat16")}
    assert (rope["cpu"]["kernel"], rope["cpu"]["available"]) == ("native", True)
    assert rope["cuda"]["kernel"] == ("native" if nvcc else "decomposition")
    assert nvcc or "built without nvcc" in rope["cuda"]["reason"]
    libraries = list(environment.folder.glob("lib/*/site-packages/xfused/*.so"))
    assert libraries and all(library.read_bytes() != b"stale" for library in libraries)


def test_contents(dist):
    with tarfile.open(dist["sdist"]) as sdist, zipfile.ZipFile(dist["wheel"]) as wheel:
        sources, installed = sdist.getnames(), wheel.namelist()
    assert not [name for name in sources if name.endswith(".so")]
    assert {"xfused/py.typed", "xfused/_binding.pyi"} <= set(installed)
    assert not [name for name in installed if name.endswith((".h", ".cpp", ".cu", ".cuh"))]
    assert not [name for name in installed if "emulated" in name or not name.startswith("xfused")]


@pytest.mark.parametrize("lender", [sys.prefix, OLDEST_TORCH], ids=["current", "oldest"])
def test_one_wheel_serves_every_torch(dist, requirements, tmp_path, lender):
    environment = Environment(tmp_path, requirements, lender)
    environment.install("--no-index", dist["wheel"])
    assert_works(environment, nvcc=HAS_NVCC)
    version = environment.run(environment.python, "-c", "import torch; print(torch.__version__)")
    assert lender != OLDEST_TORCH or version.stdout.startswith("2.9.")


@pytest.mark.parametrize(
    ("source", "nvcc"), [("sdist", False), ("folder", False), ("git", False), ("git", True)]
)
def test_install_from_source(checkout, dist, requirements, tmp_path, source, nvcc):
    if nvcc and not HAS_NVCC:
        pytest.skip("nvcc is not on PATH")
    sources = {"sdist": dist["sdist"], "folder": checkout, "git": f"git+{checkout.as_uri()}"}
    environment = Environment(tmp_path, requirements)
    environment.install(sources[source], **build_settings(nvcc=nvcc))
    assert_works(environment, nvcc=nvcc)
