"""This module finds the differences between the outcomes of an untouched block and a rewritten one."""

import math

import torch


def _largest(tensor):
    return tensor.detach().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


def _strides(tensor):
    """Give the strides that mean something."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def _brief(value):
    return f"a tensor of shape {tuple(value.shape)}" if torch.is_tensor(value) else repr(value)


def _mismatch(want, got, tolerance, floor=0.0):
    """Say how two values differ, or give None. Floats may differ by `tolerance` times the largest of them."""
    if not torch.is_tensor(want) or not torch.is_tensor(got):
        if type(want) is type(got) and (want == got or (type(want) is float and math.isclose(want, got))):
            return None
        return f"{_brief(got)}, not {_brief(want)}"
    for aspect in ("shape", "dtype", "device", "layout"):
        if getattr(want, aspect) != getattr(got, aspect):
            return f"{aspect} {getattr(got, aspect)}, not {getattr(want, aspect)}"
    want, got = want.detach().to_dense(), got.detach().to_dense()
    if torch.equal(want, got):
        return None
    if not want.is_floating_point():
        return f"{int((want != got).sum())} of {want.numel()} entries differ"
    size = max(_largest(want), floor)
    wrong = ~torch.isclose(got, want, rtol=0, atol=tolerance * size, equal_nan=True)
    if not wrong.any():
        return None
    return f"{int(wrong.sum())} of {want.numel()} entries differ, by up to {_largest(got - want):.2g} in {size:.2g}"


def mismatches(want, got, tolerance, floor=0.0):
    """Compare two dicts of values, and yield a sentence for each name whose values differ."""
    for name in want | got:
        if name not in want or name not in got:
            yield f"{name} is {'missing' if name in want else 'new'}"
        elif problem := _mismatch(want[name], got[name], tolerance, floor):
            yield f"{name}: {problem}"


def _gradient_differences(want, got, tolerance):
    present = [gradient.to_dense() for gradient in want.values() if gradient is not None]
    if not all(gradient.isfinite().all() for gradient in present):
        return  # how far a NaN spreads through zeros depends on the order of the ops
    floor = 0.01 * max([1.0, *map(_largest, present)])  # some gradients are zero but for rounding
    for name in want | got:
        pair = want.get(name), got.get(name)
        tensors = [each for each in pair if each is not None]
        if len(tensors) == 1 and not _largest(tensors[0].to_dense()):
            yield "None or zeros", f"{name}: {'zeros, not None' if pair[0] is None else 'None, not zeros'}"
        elif problem := _mismatch(*pair, tolerance, floor):
            yield "gradient", f"{name}: {problem}"


def _error_differences(want, got, where=""):
    if not (want and got):
        first_line = str(want or got).partition("\n")[0]
        yield "lost error" if want else "new error", f"{where}{type(want or got).__name__}: {first_line[:200]}"


def overwrites_saved_tensor(outcome):
    """Tell whether autograd refused the backward because of a write in place. Some blocks of the corpus do that."""
    return "modified by an inplace operation" in str(outcome.backward_error)


def ran_no_expert(want, got):
    """Tell whether every pair was dropped, so that the original's result is zeros with no history.

    The fused block could know that only by waiting for the device, so its result has a history as always.
    """
    pairs = [(value, got.results.get(name)) for name, value in want.results.items() if torch.is_tensor(value)]
    differing = [
        value for value, other in pairs if torch.is_tensor(other) and value.requires_grad != other.requires_grad
    ]
    return bool(differing) and not any(value.requires_grad or value.any() for value in differing)


def differences(want, got, tolerance):
    """Yield the kind and a description of each difference between two outcomes."""
    if want.error or got.error:
        yield from _error_differences(want.error, got.error)
        return
    values = [("result", each) for each in mismatches(want.results, got.results, tolerance, floor=0.01)]
    values += [("effect", each) for each in mismatches(want.effects, got.effects, tolerance, floor=0.01)]
    yield from values
    if ran_no_expert(want, got):
        return
    for name, value in want.results.items():
        other = got.results.get(name)
        if torch.is_tensor(value) and torch.is_tensor(other) and value.shape == other.shape:
            if _strides(value) != _strides(other):
                yield "strides", f"{name}: {other.stride()}, not {value.stride()}"
            if value.requires_grad != other.requires_grad:
                yield "requires_grad", f"{name}: {other.requires_grad}, not {value.requires_grad}"
    if values or overwrites_saved_tensor(want):
        return  # the gradients differ as a consequence, or the original has none
    if want.backward_error or got.backward_error:
        yield from _error_differences(want.backward_error, got.backward_error, "in the backward, ")
    else:
        yield from _gradient_differences(want.gradients, got.gradients, tolerance)
