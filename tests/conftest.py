"""Parametrizes tests by device.

A test that takes `target` runs on every device and on emulated CUDA; one that takes `any_target`
runs on every CPU instruction set too. Other tests count as CPU tests.
"""

import os
import tempfile
from collections import Counter

os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads starve other test workers
# A graph cached by another version of the sources would hide what these ones compile to.
_compile_cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _compile_cache.name

import pytest
import torch

from tests.targets import Target, device_targets, other_instruction_sets, remote_targets

_passed = Counter()


def pytest_addoption(parser):
    def names(text):
        return [name.strip().lower() for name in text.split(",")]

    parser.addoption(
        "--device", type=names, default=[], help="run only these; each must be present"
    )
    parser.addoption("--require-device", type=names, default=[], help="fail unless these ran")


def _required(config):
    return [*config.getoption("device"), *config.getoption("require_device")]


def pytest_configure(config):
    targets = [*device_targets(), *other_instruction_sets(), *remote_targets()]
    known = {target.name: target for target in targets}
    known = {target.group: target for target in reversed(targets)} | known
    for name in _required(config):
        if name not in known:
            raise pytest.UsageError(f"expected devices among {', '.join(known)}; got {name!r}")
        if absence := known[name].absence():
            raise pytest.UsageError(f"the device {name} was named, but {absence}")
    if hasattr(config, "workerinput") and torch.get_num_threads() > 2:
        torch.set_num_threads(2)


def _is_chosen(target, config):
    chosen = config.getoption("device")
    return not chosen or target.name in chosen or target.group in chosen


def _is_listed(target, names):
    return target.name in names or (target.group != "cpu" and target.group in names)


def pytest_generate_tests(metafunc):
    for fixture in {"target", "any_target"}.intersection(metafunc.fixturenames):
        named = [mark.args for mark in metafunc.definition.iter_markers("only_on")]
        targets = device_targets()
        if fixture == "any_target":
            remote = remote_targets() if metafunc.config.getoption("device") else []
            targets += [*other_instruction_sets(), *remote]
        targets = [
            target
            for target in targets
            if all(_is_listed(target, only) for only in named)
            and _is_chosen(target, metafunc.config)
        ]
        metafunc.parametrize(fixture, targets, ids=str, indirect=True)


def _target_of(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return parameters.get("target") or parameters.get("any_target") or Target("cpu")


def pytest_collection_modifyitems(config, items):
    unasked = [name for name in ("huge", "package") if name not in config.getoption("markexpr")]
    items[:] = [
        item
        for item in items
        if isinstance(_target_of(item), Target)
        and _is_chosen(_target_of(item), config)
        and not any(map(item.get_closest_marker, unasked))
    ]
    for item in items:
        target = _target_of(item)
        item.user_properties.append(("device", target.name))
        if target.name != "cpu" and target.absence():
            item.add_marker(pytest.mark.skip(reason=f"{target}: {target.absence()}"))


@pytest.fixture
def target(request):
    with request.param.active():
        yield request.param


@pytest.fixture
def any_target(request):
    with request.param.active():
        yield request.param


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _passed[dict(report.user_properties).get("device")] += 1


def _silent_devices(config):
    whole_run = not (hasattr(config, "workerinput") or config.option.collectonly)
    ran = {*_passed, *(target.group for target in remote_targets() if target.name in _passed)}
    return [name for name in _required(config) if whole_run and name not in ran]


def pytest_sessionfinish(session):
    if _silent_devices(session.config) and session.exitstatus == 0:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    counts = ", ".join(f"{name} {count}" for name, count in sorted(_passed.items()))
    terminalreporter.write_line(f"tests passed by device: {counts}")
    for name in _silent_devices(config):
        terminalreporter.write_line(f"ERROR: no test passed on {name}", red=True)
