from xfused.backends.xla.lowerings import lower_as_decomposed
from xfused.ops import norm

lower_as_decomposed(norm.RmsNorm, norm.FusedAddRmsNorm, norm.LayerNorm)
lower_as_decomposed(norm.RmsNormGrad, norm.FusedAddRmsNormGrad, norm.LayerNormGrad)
