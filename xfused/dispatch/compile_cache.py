"""Keeps torch.compile's cache on disk from serving a graph that another xfused was traced into.

That cache knows an op by its name alone, but stores the decomposition, the backward pass and the
choice of kernel that the op gave when it was traced.
"""

import functools
import hashlib
from pathlib import Path

from torch._guards import CompileContext

from xfused import registry


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(registry.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def join_cache_key() -> None:
    """Dynamo runs each op on fake tensors before the cache is consulted, so that is soon enough."""
    if CompileContext.try_get() is None:
        return
    from torch._inductor import config

    # Despite its name, this is the setting for a library's own share of the key.
    marked = config.unsafe_marked_cacheable_functions
    share = f"{_source_digest()} {registry.user_choices()}"
    config.unsafe_marked_cacheable_functions = {**marked, "torch.ops.xfused": share}
