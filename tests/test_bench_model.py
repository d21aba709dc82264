"""`xfused bench-model`."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from xfused.bench import model as bench
from xfused.cli import main

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr("xfused.bench.timing.ROUNDS", 1)


@pytest.mark.only_on("cpu", "cuda")
def test_every_phase_has_times_and_memory(target, tmp_path, capsys):
    path = tmp_path / "model.json"
    assert main(f"bench-model random-tiny --device {target} --tokens 9 --json {path}".split()) == 0
    found = json.loads(path.read_text())["measurements"]
    assert {(each["phase"], each["contender"]) for each in found} >= {
        (phase, name) for phase in bench.PHASES for name in ("plain", "xfused")
    }
    assert all(each["milliseconds"] > 0 and each["peak_bytes"] > 0 for each in found)
    assert "speed-up" in capsys.readouterr().out


def test_peak_memory_is_what_is_held_at_once():
    def thunk():
        for _ in range(3):
            kept = torch.empty(1000, dtype=torch.uint8), torch.empty(24, dtype=torch.uint8)
            del kept

    assert bench.peak_bytes(lambda: thunk, "cpu") == 1024


def test_a_peer_that_patches_every_llama_changes_only_its_own_runs(monkeypatch):
    from transformers.models.llama import modeling_llama

    original, calls = modeling_llama.apply_rotary_pos_emb, []

    def rotary(*args):
        calls.append(1)
        return original(*args)

    def apply_liger_kernel_to_llama(cross_entropy, fused_linear_cross_entropy, model):
        modeling_llama.apply_rotary_pos_emb = rotary

    liger = SimpleNamespace(apply_liger_kernel_to_llama=apply_liger_kernel_to_llama)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    monkeypatch.setattr(bench, "can_run_liger", lambda model: True)
    contenders = bench.contenders_for(bench.load_model("random-tiny", "cpu", torch.float32))
    measured = bench.measure_phase(contenders, "decode", 2, 5, compiled=False)
    assert [each.contender for each in measured] == ["plain", "xfused", "Liger-Kernel"]
    assert calls and modeling_llama.apply_rotary_pos_emb is original


def test_the_large_random_model_has_about_a_billion_parameters():
    model = bench.load_model("random-1b", "meta", torch.bfloat16)
    assert 1.0e9 < model.num_parameters() < 1.2e9


def test_a_folder_without_a_model(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["bench-model", str(tmp_path)])
    assert "cannot use" in capsys.readouterr().err
