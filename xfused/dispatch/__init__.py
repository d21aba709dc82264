"""Takes a call from its public function to a kernel, in every way that PyTorch can run it."""

from xfused.dispatch.op import Gradients, Op
from xfused.dispatch.parameters import FloatTensor, IndexTensor, Number

__all__ = ["FloatTensor", "Gradients", "IndexTensor", "Number", "Op"]
