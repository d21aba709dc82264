"""Fixed costs: of a call on tensors of 8 elements, against `torch.add`, and of the import."""

import statistics
import subprocess
import sys

import torch

import xfused
from xfused.bench.timing import Thunk, race

BASELINE = "torch.add"
TARGET = 3.0


def _tiny_calls(device: str) -> dict[str, Thunk]:
    x, row = torch.rand(1, 8, device=device), torch.rand(8, device=device)
    ones, zero = (
        torch.ones(1, 1, dtype=torch.int64, device=device),
        torch.tensor([0], device=device),
    )
    padded, heads, qkv = x[None], x[None, None], torch.rand(1, 12, device=device)
    cache, keys, values = (torch.rand(n, 1, 1, 1, 8, device=device) for n in (2, 1, 1))
    keys, values, lengths = keys[0], values[0], ones[0]
    packing = xfused.get_padding_offset(ones, lengths)
    return {
        BASELINE: lambda: torch.add(x, x),
        "batch_norm": lambda: xfused.batch_norm(x, row, row),
        "c_embedding": lambda: xfused.c_embedding(x, zero),
        "fused_add_rms_norm": lambda: xfused.fused_add_rms_norm(x, x, row),
        "fused_elementwise_add": lambda: xfused.fused_elementwise_add(x, x, fuse_activation="relu"),
        "fused_get_rotary_embedding": lambda: xfused.fused_get_rotary_embedding(zero, 8),
        "fused_qkv_rope": lambda: xfused.fused_qkv_rope(qkv, zero, num_heads=1, head_dim=4),
        "fused_rope": lambda: xfused.fused_rope(heads, cos=x, sin=x),
        "gather_rows": lambda: xfused.gather_rows(x, zero),
        "geglu": lambda: xfused.geglu(x, x),
        "get_padding_offset": lambda: xfused.get_padding_offset(ones, lengths, token_num=1),
        "layer_norm": lambda: xfused.layer_norm(x, (8,), row, row),
        "mean": lambda: xfused.mean(x),
        "qkv_transpose_split": lambda: xfused.qkv_transpose_split(
            qkv, packing, num_heads=1, head_dim=4
        ),
        "rebuild_padding": lambda: xfused.rebuild_padding(x, packing),
        "remove_padding": lambda: xfused.remove_padding(padded, packing),
        "restore_padding": lambda: xfused.restore_padding(x, packing),
        "rms_norm": lambda: xfused.rms_norm(x, (8,), row),
        "silu": lambda: xfused.silu(x),
        "softmax": lambda: xfused.softmax(x),
        "sqrt": lambda: xfused.sqrt(x),
        "swiglu": lambda: xfused.swiglu(x, x),
        "transpose_remove_padding": lambda: xfused.transpose_remove_padding(heads, packing),
        "write_cache_kv": lambda: xfused.write_cache_kv(heads, heads, cache, lengths),
        "write_paged_kv": lambda: xfused.write_paged_kv(padded, padded, keys, values, zero),
    }


def call_times(device: str) -> dict[str, float]:
    """In microseconds, with BASELINE among them."""
    return race(_tiny_calls(device), device)


def import_time() -> float:
    """The milliseconds that `import xfused` adds to a new process that has imported torch."""
    script = "import timeit, torch; print(timeit.timeit('import xfused', 'gc.enable()', number=1))"
    command = [sys.executable, "-c", script]
    return 1e3 * statistics.median(float(subprocess.check_output(command)) for _ in range(3))
