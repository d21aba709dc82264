"""Every op takes NumPy arrays, and gives the bits that it gives for tensors."""

import ml_dtypes
import numpy
import pytest
import torch
from torch.utils import _pytree as pytree

import xfused
from tests.params import each_sample, kernel_forced
from xfused.integrations.arrays import as_array, as_tensor
from xfused.testing.case import tensors_in
from xfused.testing.compare import same_bits
from xfused.testing.verify import check_values

pytestmark = pytest.mark.filterwarnings("error")


def plain(array):
    return array


def read_only(array):
    array.flags.writeable = False
    return array


def negative_strides(array):
    return numpy.flip(numpy.flip(array).copy()) if array.ndim else array


def swapped_bytes(array):
    return array.astype(array.dtype.newbyteorder()) if array.dtype.kind in "if" else array


def field_of_a_record(array):
    records = numpy.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def through_numpy(cases, arrange):
    """The op as a function of tensors, which it sees only as arrays."""

    def function(**arguments):
        writes = {name for name in cases.mutated if name in arguments}
        arrays = {
            name: pytree.tree_map_only(
                torch.Tensor,
                lambda t, name=name: (
                    as_array(t) if arrange is read_only and name in writes else arrange(as_array(t))
                ),
                value,
            )
            for name, value in arguments.items()
        }
        result = cases.function(**arrays)
        assert not tensors_in(result)
        for name in writes:
            if isinstance(arguments[name], torch.Tensor):
                arguments[name].copy_(as_tensor(arrays[name]).clone())
        return pytree.tree_map_only(numpy.ndarray, as_tensor, result)

    return function


@each_sample([torch.bfloat16, torch.float64, torch.int32])
def test_arrays_give_the_bits_of_tensors(cases, dtype, sample):
    with kernel_forced(cases.op, "cpu", dtype):
        result = check_values(cases, sample.to("cpu"), dtype, through_numpy(cases, plain))
    expected = cases.function(**sample.to("cpu").arguments)
    assert all(map(same_bits, tensors_in(result), tensors_in(expected)))


@pytest.mark.parametrize("arrange", [read_only, negative_strides, swapped_bytes, field_of_a_record])
@each_sample([torch.bfloat16, torch.float32])
def test_any_array(cases, dtype, sample, arrange):
    check_values(cases, sample.to("cpu"), dtype, through_numpy(cases, arrange))


@each_sample([torch.float32], kind="bad_calls")
def test_bad_calls_raise_as_with_tensors(cases, dtype, sample):
    with pytest.raises(sample.error, match=f"^{cases.op}: expected"):
        cases.function(**sample.sample.to("cpu").map(as_array).arguments)


@pytest.mark.parametrize("dtype", [numpy.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("arrange", [plain, read_only])
def test_nothing_is_copied(dtype, arrange):
    array = arrange(numpy.ones((4, 6), dtype)[1:, ::2].T)
    back = as_array(as_tensor(array))
    assert (back.dtype, back.ctypes.data, back.strides) == (dtype, array.ctypes.data, array.strides)


@pytest.mark.parametrize("arrange", [plain, negative_strides, swapped_bytes])
def test_in_place_writes_to_the_array_and_returns_it(arrange):
    q = arrange(numpy.array([[[[1, 0]], [[1, 0]]]], numpy.float32))
    assert xfused.fused_rope(q, inplace=True) is q
    numpy.testing.assert_allclose(q[0, :, 0], [[1, 0], [numpy.cos(1), numpy.sin(1)]], rtol=1e-6)


def test_a_read_only_array_is_never_written():
    q, k = numpy.ones((1, 2, 1, 2)), read_only(numpy.ones((1, 2, 1, 2)))
    with pytest.raises(ValueError, match=r"fused_rope: .* read-only"):
        xfused.fused_rope(q, k, inplace=True)
    assert (q == 1).all() and (k == 1).all()


def test_the_first_argument_decides_the_type_of_the_result():
    table = torch.eye(3, requires_grad=True)
    assert xfused.gather_rows(table, numpy.array([2])).requires_grad
    assert xfused.gather_rows(numpy.eye(3), torch.tensor([2])).tolist() == [[0, 0, 1]]
    assert isinstance(xfused.gather_rows(numpy.eye(3), [2]), numpy.ndarray)


def test_a_gradient_is_not_dropped():
    tables = torch.ones(1, 2, requires_grad=True)
    with pytest.raises(TypeError, match="sin not to require a gradient"):
        xfused.fused_rope(numpy.ones((1, 1, 1, 2)), sin=tables, cos=tables)


@pytest.mark.parametrize(
    "table", [numpy.array(["a"]), numpy.array([None]), numpy.ma.array([1.0], mask=[True])]
)
def test_arrays_that_no_tensor_can_stand_for(table):
    with pytest.raises(TypeError, match="gather_rows: expected table to"):
        xfused.gather_rows(table, [0])
