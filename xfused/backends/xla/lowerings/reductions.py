from xfused import registry
from xfused.backends.xla.lowerings import lower_as_decomposed
from xfused.ops.batch_norm import BatchNorm, BatchNormGrad
from xfused.ops.reductions import Mean, Sqrt, SqrtGrad
from xfused.ops.softmax import Softmax, SoftmaxGrad

lower_as_decomposed(Softmax, SoftmaxGrad, Mean, BatchNorm, BatchNormGrad, SqrtGrad)
registry.add_kernel(
    Sqrt.name, "xla", Sqrt.dtypes, registry.Kernel("xla", run=Sqrt.by_pytorch, differentiable=True)
)
