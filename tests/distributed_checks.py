"""What each of two processes runs for test_distributed.py. Usage: RANK FOLDER [CHECK ...].

Both make the same checks in the same order. A failure ends the run, since they may be out of step.
"""

import datetime
import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import xfused
from tests.params import kernel_forced
from xfused.testing import all_cases
from xfused.testing.case import Draw, tensors_in
from xfused.testing.verify import differentiable_inputs, forward_for_backward, gradients, in_float64

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@functools.cache
def mesh(*shape):
    return dist.device_mesh.init_device_mesh("cpu", shape or (2,))


def mine(tensor, dim):
    return tensor.detach().chunk(2, dim)[dist.get_rank()].clone().requires_grad_()


def sharded(tensor, dim=None):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placement = Replicate() if dim is None else Shard(dim)
    return distribute_tensor(tensor.detach().clone(), mesh(), [placement], src_data_rank=None)


def whole(tree):
    return pytree.tree_map(lambda x: x.full_tensor() if hasattr(x, "full_tensor") else x, tree)


def communications():
    from torch.distributed.tensor.debug import CommDebugMode

    return CommDebugMode()


@check
def vocabulary_parallel_embedding():
    for dtype in (torch.float32, torch.bfloat16):
        draw = Draw(dtype)
        table, ids, grad = draw(11, 24), draw.integers(11, 3, 9), draw(3, 9, 24)
        shard, exact = mine(table, 0), table.double().requires_grad_()
        with xfused.strict():
            out = xfused.mp_allreduce(xfused.c_embedding(shard, ids, 6 * dist.get_rank(), 11))
            out.backward(grad)
        F.embedding(ids, exact).backward(grad.double())
        assert torch.equal(out, table[ids])
        assert_close(shard.grad, mine(exact.grad, 0).to(dtype))


def _tensor_parallel_mlp(group, prepare=lambda function: function):
    def mlp(x, gate, up, down):
        x = xfused.c_identity(x, group)
        return xfused.mp_allreduce(xfused.swiglu(x @ gate, x @ up) @ down, group)

    draw = Draw(torch.float64)
    x, gate, up, down = (
        draw(*shape).requires_grad_() for shape in ((5, 8), (8, 6), (8, 6), (6, 8))
    )
    parts, grad = (x, mine(gate, 1), mine(up, 1), mine(down, 0)), draw(8, 5).T
    kept = grad.clone()
    out, expected = prepare(mlp)(*parts), (F.silu(x @ gate) * (x @ up)) @ down
    assert_close(out, expected)
    dx, dgate, dup, ddown = torch.autograd.grad(expected, (x, gate, up, down), grad)
    wanted = dx, mine(dgate, 1), mine(dup, 1), mine(ddown, 0)
    assert_close(torch.autograd.grad(out, parts, grad), wanted)
    assert torch.equal(grad, kept)


@check
def tensor_parallel_mlp():
    for group in (None, dist.new_group([0, 1]), mesh()):
        _tensor_parallel_mlp(group)


@check
def tensor_parallel_mlp_compiled():
    for group in (None, mesh()):
        _tensor_parallel_mlp(
            group, functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
        )


@check
def collectives_change_no_input_and_differentiate_twice():
    x, grad = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    assert (xfused.mp_allreduce(x).tolist(), x.tolist()) == ([2] * 3, [1] * 3)
    (first,) = torch.autograd.grad(xfused.c_identity(x), x, grad, create_graph=True)
    assert (first.tolist(), grad.tolist()) == ([2] * 3, [1] * 3)
    assert torch.autograd.grad(first.sum(), grad)[0].tolist() == [1] * 3


@check
def only_the_group_is_summed():
    alone, _ = dist.new_subgroups(1)
    assert xfused.mp_allreduce(torch.ones(()), alone).item() == 1
    with pytest.raises(ValueError, match="mesh of one dimension"):
        xfused.mp_allreduce(torch.ones(()), mesh(1, 2))


def _any_sharding(cases):
    """Each tensor, split along each of its dimensions in turn, while the rest are replicated."""
    for sample in map(in_float64, cases.samples(Draw(torch.float64))):
        if torch.__version__ < "2.10" and not all(x.numel() for x in tensors_in(sample.arguments)):
            continue  # its DTensor cannot gather an empty tensor
        for name, value in sample.arguments.items():
            for dim in range(value.ndim if isinstance(value, torch.Tensor) else 0):
                _one_sharding(cases, sample, name, dim)


def _one_sharding(cases, sample, split, along):
    written, what = {}, f"{sample.name}, {split} along {along}: {{}}".format

    def distributed(**arguments):
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                arguments[name] = spread(value, along if name == split else None)
                if name in cases.mutated:
                    written[name] = arguments[name]
        return whole(cases.function(**arguments))

    plain = sample.to("cpu").arguments
    with kernel_forced(cases.op, "cpu", torch.float64):
        result = distributed(**sample.to("cpu").arguments)
    assert_close(tensors_in(result), tensors_in(cases.function(**plain)), msg=what, equal_nan=True)
    assert_close(whole(written), {name: plain[name] for name in written}, msg=what)
    if names := differentiable_inputs(cases, sample, ()):
        actual, expected = (gradients_of(f, sample, names) for f in (distributed, cases.function))
        assert_close(actual, expected, msg=what, equal_nan=True)


def spread(tensor, dim):
    """Like `sharded`, but gradients flow back to the tensor."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    everywhere = DTensor.from_local(tensor.contiguous().clone(), mesh(), [Replicate()])
    return everywhere if dim is None else everywhere.redistribute(placements=[Shard(dim)])


def gradients_of(function, sample, names):
    results, leaves = forward_for_backward(function, sample.to("cpu"), names)
    draw = Draw(torch.float64, seed=1)
    return gradients(results, leaves, [draw(*each.shape, dtype=each.dtype) for each in results])


for _op, _cases in all_cases().items():
    CHECKS[f"dtensor_{_op}"] = functools.partial(_any_sharding, _cases)


@check
def a_norm_sharded_by_sequence_sends_nothing():
    draw = Draw(torch.float32)
    x, weight, grad = draw(2, 4, 8), draw(8).requires_grad_(), draw(2, 4, 8)
    expected = F.rms_norm(x, [8], weight, 1e-6)
    compiled = torch.compile(xfused.rms_norm, fullgraph=True, backend="aot_eager")
    for function in (compiled, xfused.rms_norm):
        shared, incoming = sharded(weight).requires_grad_(), sharded(grad, 1)
        with xfused.strict():
            out = function(sharded(x, 1), [8], shared, 1e-6)
            (partial,) = torch.autograd.grad(out, shared, incoming)
        assert out.placements[0].is_shard(1) and partial.placements[0].is_partial()
        assert_close(whole(out), expected)
        assert_close(whole(partial), torch.autograd.grad(expected, weight, grad, True)[0])
    with communications() as seen:
        torch.autograd.grad(xfused.rms_norm(sharded(x, 1), [8], shared), shared, incoming)
    assert seen.get_total_counts() == 0


@check
def rope_by_head_with_plain_tables_sends_nothing():
    draw = Draw(torch.float32)
    q, k, tables = draw(2, 5, 4, 8), draw(2, 5, 2, 8), {"sin": draw(5, 8), "cos": draw(5, 8)}
    with communications() as seen:
        rotated = xfused.fused_rope(sharded(q, 2), sharded(k, 2), **tables)
    assert seen.get_total_counts() == 0
    assert_close(whole(rotated), xfused.fused_rope(q, k, **tables))


@check
def a_cache_split_by_head_stays_where_it_is():
    k, cache = Draw(torch.float32)(3, 4, 8), torch.zeros(2, 2, 4, 8)
    caches = sharded(cache, 2), sharded(cache, 2)
    with communications() as seen:
        xfused.write_paged_kv(sharded(k, 1), sharded(-k), *caches, [3, 0, 1])
    assert seen.get_total_counts() == 0
    assert_close([whole(each).flatten(0, 1)[[3, 0, 1]] for each in caches], [k, -k])


@check
def partial_sums_are_added_first():
    from torch.distributed.tensor import DTensor, Partial

    x = Draw(torch.float32)(3, 8)
    assert_close(whole(xfused.silu(DTensor.from_local(x, mesh(), [Partial()]))), F.silu(2 * x))


@check
def a_mesh_of_two_dimensions():
    from torch.distributed.tensor import Shard, distribute_tensor

    x = Draw(torch.float32)(3, 5, 8)
    out = xfused.rms_norm(distribute_tensor(x, mesh(1, 2), [Shard(2), Shard(1)]), [8])
    assert out.placements[1] == Shard(1)
    assert_close(whole(out), F.rms_norm(x, [8]))


@check
def in_place():
    q = Draw(torch.float32)(2, 5, 4, 8)
    for dim in range(4):
        target = sharded(q, dim)
        assert xfused.fused_rope(target, inplace=True) is target
        assert target.placements[0].is_shard(dim)
        assert_close(whole(target), xfused.fused_rope(q))


@check
def errors_name_the_whole_shape():
    with pytest.raises(ValueError, match=r"c_embedding: expected weight .* got \[4\]"):
        xfused.c_embedding(sharded(torch.ones(4), 0), [0])


def main(rank, folder, names):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=30),
    )
    for name in names or CHECKS:
        print(name, flush=True)
        CHECKS[name]()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
