from xfused.backends.xla.lowerings import lower_as_decomposed
from xfused.ops.elementwise import FORWARD_OPS, GRADIENT_OPS
from xfused.ops.gated import Geglu, GegluGrad, Silu, SiluGrad, Swiglu, SwigluGrad

lower_as_decomposed(*FORWARD_OPS, *GRADIENT_OPS)
lower_as_decomposed(Silu, SiluGrad, Swiglu, SwigluGrad, Geglu, GegluGrad)
