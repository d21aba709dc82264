"""Runs every op on inputs that XLA shards over four devices, for test_distributed.py."""

import torch
import torch_xla
import torch_xla.distributed.spmd as spmd
from torch_xla import runtime

import xfused
from tests.xla_metrics import xla_activity
from xfused.testing import all_cases
from xfused.testing.case import Draw
from xfused.testing.verify import check_gradients, check_values, differentiable_inputs

runtime.use_spmd()
assert runtime.global_runtime_device_count() == 4
MESH = spmd.Mesh(list(range(4)), (4,), ("model",))


def shard(tensor, dim=0):
    if tensor.ndim:
        names = tuple("model" if each == dim % tensor.ndim else None for each in range(tensor.ndim))
        spmd.mark_sharding(tensor, MESH, names)
    return tensor


for cases in all_cases().values():
    for dtype, dim in ((torch.float32, 0), (torch.bfloat16, -1)):
        if dtype not in xfused.registry.ops[cases.op].dtypes:
            continue
        print(cases.op, dtype, flush=True)
        sample = next(iter(cases.samples(Draw(dtype))))

        def sharded(sample=sample, dim=dim):
            return sample.to("xla").map(lambda tensor: shard(tensor, dim))

        check_values(cases, sharded(), dtype)
        if names := differentiable_inputs(cases, sample, ()):
            check_gradients(cases, sharded(), dtype, names)

# Four devices share five indices unevenly.
for lookup in (xfused.gather_rows, xfused.c_embedding):
    table = torch.ones(3, 2).to("xla").requires_grad_()
    lookup(table, shard(torch.tensor([0, 2, 2, 2, 0]).to("xla"))).sum().backward()
    assert table.grad.cpu()[:, 0].tolist() == [2, 0, 3]

# Work that is split by row stays split, and on the devices.
draw = Draw(torch.bfloat16)
x, weight = shard(draw(8, 16).to("xla")), draw(16).to("xla")
with xla_activity() as activity:
    out = xfused.swiglu(xfused.rms_norm(x, 16, weight), x)
assert (activity.fallbacks, activity.transfers_to_host) == ([], 0), activity
assert "devices=[4,1]" in torch_xla._XLAC._get_xla_sharding_spec(out)
print("all match")
