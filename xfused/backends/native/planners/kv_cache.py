from torch import Tensor

from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.row_copy import KERNEL, Part, RowMap, launch_copy
from xfused.ops.kv_cache import Paged, WriteCacheKv, WritePagedKv
from xfused.registry import Refusal


def _packed_k(cache: Tensor, k: Tensor, width: int) -> Part:
    batches, heads, capacity, head_dim = cache.shape
    try:
        packed = cache.view(batches, heads, head_dim // width, capacity, width)
    except RuntimeError:
        raise Refusal("packed_k needs evenly spaced [M, D] blocks in the cache") from None
    return Part(packed.movedim(3, 1), k.transpose(1, 2).unflatten(3, (head_dim // width, width)))


@planner(WriteCacheKv, kernel=KERNEL)
def plan_write_cache_kv(recorder: Recorder, call: WriteCacheKv, outputs: tuple[()]) -> None:
    batches, _, padded, _ = call.k.shape
    pairs = zip(call.cache_kv, (call.k, call.v), strict=True)
    parts = [Part(cache.transpose(1, 2), x.transpose(1, 2)) for cache, x in pairs]
    if call.packed_k:
        parts[0] = _packed_k(call.cache_kv[0], call.k, call.pack_width)
    start = None if call.start is None else call.start.flatten().expand(batches)
    sizes = [padded, call.cache_kv.shape[3]]
    launch_copy(recorder, RowMap.APPEND, [call.seq_lens.flatten(), start], sizes, parts)


def slot_sizes(call: Paged) -> list[int]:
    """The scalars that the C++ struct SlotMap reads."""
    blocks, block_size = (0, 0) if call.k_cache is None else call.k_cache.shape[:2]
    return [blocks * block_size, block_size]


@planner(WritePagedKv, kernel=KERNEL)
def plan_write_paged_kv(recorder: Recorder, call: WritePagedKv, outputs: tuple[()]) -> None:
    pairs = zip(call.caches(), (call.k, call.v), strict=True)
    parts = [Part(cache, x[None], scale, scales) for (cache, scale, scales), x in pairs]
    launch_copy(recorder, RowMap.SLOTS, [call.slot_mapping], slot_sizes(call), parts)
