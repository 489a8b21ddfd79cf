"""Makes `fully_shard` in older releases of torch treat integer parameters as it does in torch 2.16.

In torch 2.11 it makes such a parameter require a gradient, which raises, and its mixed precision casts the parameter.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn


class _LikeParameter(type):
    """Makes a class that acts as `nn.Parameter`, except that it never makes an integer tensor require a gradient."""

    def __call__(cls, data: Tensor, requires_grad: bool = True) -> nn.Parameter:
        return nn.Parameter(data, requires_grad and (data.is_floating_point() or data.is_complex()))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, nn.Parameter)


@functools.cache
def accept_integer_parameters() -> None:
    """Patch FSDP2, once, if torch is older than 2.16. Floating parameters are treated as before."""
    if torch.__version__ >= "2.16" or not torch.distributed.is_available():
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    module: Any = _fsdp_param
    choose_dtypes = module.FSDPParam.init_dtype_attrs

    def init_dtype_attrs(self: Any, *args: Any, **kwargs: Any) -> None:
        choose_dtypes(self, *args, **kwargs)
        if self.orig_dtype == torch.uint8:
            self.param_dtype = None

    module.FSDPParam.init_dtype_attrs = init_dtype_attrs
    module.nn = types.SimpleNamespace(**vars(nn) | {"Parameter": _LikeParameter("Parameter", (), {})})
