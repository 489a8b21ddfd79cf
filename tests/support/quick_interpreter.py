"""Makes Triton's interpreter quicker, without changing what it computes or refuses.

It spends most of its time on types, which it derives anew for each operation. Here Triton's own code derives each
once, and the result is remembered by the types' names.
"""

import functools
from dataclasses import replace

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def speed_up():
    # The interpreter tests each integer operation for overflow, and then ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _patch_once_in_each_launch()
    _remember_block_types()
    _remember_tensor_attributes()
    _remember_broadcasts()
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype, lambda dtype: dtype.name)
    TritonSemantic.computation_type_impl = _remembering(
        TritonSemantic.computation_type_impl,
        lambda _, left, left_is_scalar, right, *flags: (left.name, left_is_scalar, right.name, flags),
    )


def _remembering(function, key_of):
    results = {}

    def remembered(*args):
        if (key := key_of(*args)) not in results:
            results[key] = function(*args)
        return results[key]

    return remembered


def _patch_once_in_each_launch():
    """The interpreter patches the language again at each call of a helper."""
    patch, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch_afresh


def _remember_block_types():
    initialize, attributes = tl.block_type.__init__, {}

    def initialize_quickly(self, element_ty, shape):
        sizes = tuple(shape.values if type(shape) is tl.tuple else shape)
        key = (element_ty.name, type(shape), sizes, *map(type, sizes))
        if key not in attributes:
            initialize(self, element_ty, shape)
            attributes[key] = vars(self)
        self.__dict__ = attributes[key].copy()

    tl.block_type.__init__ = initialize_quickly


def _remember_tensor_attributes():
    initialize, attributes = tl.tensor.__init__, {}

    def initialize_quickly(self, handle, type):
        if type.name not in attributes:
            initialize(self, None, type)
            attributes[type.name] = vars(self)
        self.__dict__ = attributes[type.name] | {"handle": handle}

    tl.tensor.__init__ = initialize_quickly


def _remember_broadcasts():
    broadcast, types = TritonSemantic.broadcast_impl_value, {}

    def widened(builder, value, type):
        if value.type.name == type.name:
            return value
        if value.type.is_block():
            return tl.tensor(builder.create_broadcast(value.handle, type.shape.values), type)
        return tl.tensor(builder.create_splat(type, value.handle), type)

    def broadcast_quickly(self, left, right):
        if (key := (left.type.name, right.type.name)) not in types:
            types[key] = [each.type for each in broadcast(self, left, right)]
        left_type, right_type = types[key]
        return widened(self.builder, left, left_type), widened(self.builder, right, right_type)

    TritonSemantic.broadcast_impl_value = broadcast_quickly
