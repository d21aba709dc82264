import torch
from torch import Tensor

from xfused import registry
from xfused.backends.xla.bitcast import bitcast
from xfused.backends.xla.lowerings import lower_as_decomposed
from xfused.dtypes import HALVES
from xfused.ops.embedding import CEmbedding, CEmbeddingGrad


def embed_halves(call: CEmbedding) -> Tensor:
    found, elsewhere = call.lookup()
    # On floats, `where` would rewrite the payloads of NaNs, which may be another dtype's numbers.
    return bitcast(torch.where(elsewhere, 0, bitcast(found, torch.int16)), found.dtype)


lower_as_decomposed(CEmbedding, CEmbeddingGrad)
_halves = registry.Kernel("xla", run=embed_halves)
registry.add_kernel(CEmbedding.name, "xla", HALVES, _halves, override=True)
