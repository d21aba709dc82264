"""Clean virtual environments, which borrow xfused's dependencies rather than download them."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert finished.returncode == 0, (finished.stdout + finished.stderr)[-6000:]
    return finished


def _site_packages(prefix):
    return Path(sysconfig.get_path("purelib", vars={"base": str(prefix)}))


def _closure(site, requirements):
    """The distributions in `site` that the requirements need, directly or not."""
    present = {canonicalize_name(d.name): d for d in metadata.distributions(path=[str(site)])}
    seen, pending = set(), [(text, "") for text in requirements]
    while pending:
        text, asked_by_extra = pending.pop()
        needed = Requirement(text)
        if needed.marker and not needed.marker.evaluate({"extra": asked_by_extra}):
            continue
        name = canonicalize_name(needed.name)
        for extra in ("", *needed.extras):
            if name in present and (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(each, extra) for each in present[name].requires or ()]
    return [present[name] for name, extra in seen if not extra]


class Environment:
    """Holds only what `requirements` need, so an undeclared dependency fails to import."""

    def __init__(self, folder, requirements, lender=sys.prefix):
        self.folder, self.python = folder, folder / "bin/python"
        venv.create(folder, symlinks=True)
        theirs, ours = _site_packages(lender), _site_packages(folder)
        tops = {file.parts[0] for each in _closure(theirs, requirements) for file in each.files}
        for top in tops - {"..", "__pycache__"}:
            (ours / top).symlink_to(theirs / top)

    def install(self, *arguments, **environment):
        pip = sys.executable, "-m", "pip", "--python", self.python
        self.run(*pip, "install", "--no-cache-dir", *arguments, **environment)

    def run(self, *command, **environment):
        return run(*command, cwd=self.folder, **environment)

    def xfused(self, *arguments):
        return self.run(self.folder / "bin/xfused", *arguments)
