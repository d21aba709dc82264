"""Fused transformer operators for PyTorch, on CPU, CUDA and XLA."""

import pkgutil

# In a checkout the sources shadow the installed package; this still finds its compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from xfused import backends, integrations, nn, registry
from xfused.dtypes import is_half_dtype
from xfused.integrations.export import decomposition_table
from xfused.integrations.patching import patch, unpatch
from xfused.memory import empty_cache
from xfused.ops.batch_norm import batch_norm
from xfused.ops.collectives import c_identity, mp_allreduce
from xfused.ops.elementwise import (
    fused_elementwise_add,
    fused_elementwise_div,
    fused_elementwise_mul,
    fused_elementwise_sub,
)
from xfused.ops.embedding import c_embedding
from xfused.ops.gated import geglu, silu, swiglu
from xfused.ops.gather import gather_rows
from xfused.ops.kv_cache import write_cache_kv, write_paged_kv
from xfused.ops.norm import fused_add_rms_norm, layer_norm, rms_norm
from xfused.ops.packing import Packing, get_padding_offset
from xfused.ops.padding import (
    qkv_transpose_split,
    rebuild_padding,
    remove_padding,
    restore_padding,
    transpose_remove_padding,
)
from xfused.ops.qkv_rope import fused_qkv_rope
from xfused.ops.reductions import mean, sqrt
from xfused.ops.rope import fused_rope
from xfused.ops.rotary_tables import fused_get_rotary_embedding
from xfused.ops.softmax import softmax
from xfused.registry import MissingKernelError, coverage, disable_kernels, explain, strict

__version__ = "0.2.0"

__all__ = [
    "MissingKernelError",
    "Packing",
    "backends",
    "batch_norm",
    "c_embedding",
    "c_identity",
    "coverage",
    "decomposition_table",
    "disable_kernels",
    "empty_cache",
    "explain",
    "fused_add_rms_norm",
    "fused_elementwise_add",
    "fused_elementwise_div",
    "fused_elementwise_mul",
    "fused_elementwise_sub",
    "fused_get_rotary_embedding",
    "fused_qkv_rope",
    "fused_rope",
    "gather_rows",
    "geglu",
    "get_padding_offset",
    "integrations",
    "is_half_dtype",
    "layer_norm",
    "mean",
    "mp_allreduce",
    "nn",
    "patch",
    "qkv_transpose_split",
    "rebuild_padding",
    "registry",
    "remove_padding",
    "restore_padding",
    "rms_norm",
    "silu",
    "softmax",
    "sqrt",
    "strict",
    "swiglu",
    "transpose_remove_padding",
    "unpatch",
    "write_cache_kv",
    "write_paged_kv",
]
