from xfused.backends.xla.lowerings import lower_as_decomposed
from xfused.ops import kv_cache, packing, padding, qkv_rope

lower_as_decomposed(
    packing.GetPaddingOffset,
    padding.RemovePadding,
    padding.RemovePaddingGrad,
    padding.RestorePadding,
    padding.RestorePaddingGrad,
    padding.RebuildPadding,
    padding.RebuildPaddingGrad,
    padding.QkvTransposeSplit,
    padding.QkvTransposeSplitGrad,
    padding.TransposeRemovePadding,
    padding.TransposeRemovePaddingGrad,
    kv_cache.WriteCacheKv,
    kv_cache.WritePagedKv,
    qkv_rope.FusedQkvRope,
    qkv_rope.FusedQkvRopeGrad,
)
