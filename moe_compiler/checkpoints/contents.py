"""Sorts a checkpoint's tensors into each block's experts and the rest, without reading any weights yet.

A tensor that is missing, misshapen or not understood raises `ValueError`. A "key" names a tensor in the checkpoint, and
a "target" names the model's tensor that it loads into.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import Format
from ..lowering.ir.matmuls import Matmul
from ..lowering.ir.operands import Projection
from ..quantization import convert
from ..quantization.coded import matmuls_of
from .experts import PackedExperts, ProjectionRows, axes_of, rows_in
from .files import Lazy
from .names import Names
from .readers import Reader, reader_for, weight_key
from .schemes import Scheme

# Beside a quantised weight, these matter only to static quantisation of activations or of the attention's cache.
_UNUSED = re.compile(
    r"(input|output|activation|[qkv])_(global_)?(scale|zero_point)|input_scale_ub|weight_shape|[kv]_bias"
)
# The shape of a tensor that release 0.2 saved only to make transformers fail. It holds nothing, and is skipped.
TRIPWIRE = (0, 0)


def with_expert(key: str, expert: int) -> str:
    """Return a checkpoint key with its last numeric component, the expert's index, replaced by `expert`."""
    return re.sub(r"^(.*)\.\d+\.", rf"\g<1>.{expert}.", key)


def role_key(owner: str, expert: int, role: str) -> str:
    """Return the key that quantisers give one expert's matrix, in a family whose 16-bit checkpoints stack the experts.

    `role` is "gate", "up", "gate_up" or "down".
    """
    return f"{owner}.{expert}.{role}_proj.weight"


class Contents:
    """An index of a checkpoint's tensors, which knows where each loads into and which ones blocks have taken."""

    def __init__(self, entries: dict[str, Lazy], names: Names, scheme: Scheme | None) -> None:
        entries = {key: entry for key, entry in entries.items() if entry.shape != TRIPWIRE}
        self.entries, self.names, self._scheme = entries, names, scheme
        self.places = {key: names.place(key) for key in dict.fromkeys(map(weight_key, entries) if scheme else entries)}
        self._keys: dict[str, list[str]] = defaultdict(list)  # by target
        self._beside: dict[str, list[str]] = defaultdict(list)  # all keys, by the part before their last dot
        self._taken: set[str] = set()
        self._readers: dict[str, Reader | None] = {}
        for key, place in self.places.items():
            for target in place.targets:
                self._keys[target].append(key)
        for key in entries:
            self._beside[key.rpartition(".")[0]].append(key)

    def keys_of(self, target: str) -> list[str]:
        """Return the checkpoint's keys that load into the model's tensor `target`."""
        return self._keys.get(target, [])

    def is_quantised(self, key: str) -> bool:
        """Tell whether the checkpoint holds the weight `key` in a quantised layout."""
        return reader_for(self.entries, key, self._scheme) is not None if self._scheme else bool(self.reader(key))

    def reader(self, key: str, transposed: bool = False) -> Reader | None:
        """Return the cached reader for the quantised weight `key`, or None if the weight is not quantised."""
        if key not in self._readers:
            if not self._scheme and self.entries[key].dtype.itemsize == 1:
                raise ValueError(f"{key} is {self.entries[key].dtype}, but the config has no quantization_config")
            kind = self._scheme and reader_for(self.entries, key, self._scheme)
            self._readers[key] = kind(self.entries, key, self._scheme, transposed) if kind and self._scheme else None
        return self._readers[key]

    def take(self, key: str) -> None:
        """Mark a checkpoint's weight, with its scales and the like, as ours to read, so that transformers skips it.

        Raises `ValueError` if a quantised weight has an unknown companion tensor that may change its meaning.
        """
        reader = self.reader(key)
        self._taken.update([*reader.keys.values(), *self._unused_beside(reader)] if reader else [key])

    def _unused_beside(self, reader: Reader) -> list[str]:
        """Return the keys that belong to a quantised weight but are not needed, such as that of a static input scale.

        Raises `ValueError` for a tensor that is not known to be such.
        """
        (layer, _, leaf), unused = reader.key.rpartition("."), []
        prefix = f"{layer}." if leaf == "weight" else f"{reader.key}_"
        for other in self._beside[layer]:
            if other in reader.keys.values() or other in self._taken or other == f"{layer}.bias":
                continue
            if self.names.place(other).target in self.names.own:
                continue
            if _UNUSED.fullmatch(other.removeprefix(prefix).removeprefix(f"{layer}.")):
                unused.append(other)
            elif other.startswith(prefix):
                raise ValueError(f"{other} may change what {reader.key} stands for, and is not supported")
        return unused

    def packed_layers(self) -> dict[str, Reader]:
        """Return the reader of each quantised weight that no block has taken and that loads unconverted, by target."""
        places = {key: place for key, place in self.places.items() if not place.converter and self._is_for_rest(key)}
        return {place.target: reader for key, place in places.items() if (reader := self.reader(key))}

    def _is_for_rest(self, key: str) -> bool:
        """Tell whether a checkpoint's weight loads into a floating tensor of the model, and no block has taken it."""
        own = self.names.own.get(self.places[key].target)
        return own is not None and own.is_floating_point() and not self._is_taken(key)

    def rest(self, left_packed: Container[str] = ()) -> dict[str, Lazy]:
        """Return, by key and unread, the checkpoint's tensors that transformers is to load: all that we do not read.

        Quantised weights among them are dequantised as they are read, unless the name that they load into is in
        `left_packed`.
        """
        expanded = {}
        for key, place in self.places.items():
            if not self._is_for_rest(key) or not (reader := self.reader(key)):
                continue
            own = self.names.own[place.target]
            wanted = None if place.converter else tuple(own.shape)
            if len(reader.shape) > 2:
                raise ValueError(f"{key} is a quantised stack of matrices, in a block that does not fuse")
            if wanted not in (None, reader.shape):
                raise ValueError(f"{key} stands for a weight of shape {list(reader.shape)}; expected {list(own.shape)}")
            if place.target in left_packed:
                self._taken.update(self._unused_beside(reader))
            else:
                self.take(key)
                expanded[key] = Lazy(reader.shape, torch.float32, lambda at, of=reader: of.weights(None)[at])  # type: ignore[misc]
        return {key: entry for key, entry in self.entries.items() if key not in self._taken} | expanded

    def check_shapes(self) -> None:
        """Raise `ValueError` if a tensor that loads unchanged, and that no block has taken, has the wrong shape.

        Some releases of transformers skip this check once there is a quantizer.
        """
        for key, place in self.places.items():
            own, is_plain = self.names.own.get(place.target), not (place.converter or self._readers.get(key))
            if own is not None and is_plain and key not in self._taken and self.entries[key].shape != own.shape:
                raise ValueError(f"{key} has shape {list(self.entries[key].shape)}; expected {list(own.shape)}")

    def _is_taken(self, key: str) -> bool:
        reader = self._readers.get(key)
        return (reader.keys["codes"] if reader else key) in self._taken


class BlockContents:
    """One block's expert weights in a checkpoint, checked but not yet read.

    `form` is the format that they will have, or None if they are not quantised and are not to be.
    """

    def __init__(self, contents: Contents, spec: BlockSpec, targets: Sequence[str], wanted: Format | None) -> None:
        """Find and check one block's expert tensors in a checkpoint, and choose the format in which they will run.

        If that is a quantised one, they are withheld from transformers. `targets` are the model's names for the block's
        tensors. Floating weights are to be quantised to `wanted`.
        """
        self._contents, self._spec, self._targets = contents, spec, list(targets)
        self._taken: list[str] = []
        projections = [(matmul, *each) for _, matmul in matmuls_of(spec) for each in matmul.projections]
        rows = {name: self._rows(matmul, name, projection) for matmul, name, projection in projections}
        found = [each for projection in rows.values() for each in projection]
        if any(found) and not all(found):
            plain = next(key for key in self._taken if not contents.reader(key))
            raise ValueError(f"{plain} is not quantised, and other weights of its block's experts are")
        self._packed = PackedExperts(spec, rows) if any(found) else None  # type: ignore[arg-type]
        self.form = self._packed.form if self._packed else wanted
        if self.form and wanted:  # quantised weights take only the choice of activations from `wanted`
            if self.form.label != wanted.label:
                raise ValueError(f"quantize: the checkpoint is quantised already, as {self.form.label}")
            self.form = replace(
                self.form, quantizes_tokens=wanted.quantizes_tokens, keeps_float_tokens=wanted.keeps_float_tokens
            )
        weights = {projection.weight.operand for projection in spec.projections} if self._packed else set()
        self._plain = [name for index, group in spec.group(targets).items() if index not in weights for name in group]
        for target in self._plain:
            self._check_plain(target)
        if self.form:
            self.withhold()

    def withhold(self) -> None:
        """Keep the block's expert tensors from transformers, since they are to be read here."""
        for key in self._taken:
            self._contents.take(key)

    def read_plain(self, device: torch.device, spares_host: bool = False) -> list[Tensor]:
        """Read the block's original tensors onto a device. Those that the checkpoint has quantised are meta tensors.

        Joining the experts' matrices into stacks takes twice their memory: the host's or, with `spares_host`, the
        device's.
        """
        return [self._tensor(target, device, spares_host) for target in self._targets]

    def read(self, device: torch.device, spares_host: bool = False) -> dict[str, Tensor]:
        """Read the experts as `read_plain` does, and return the tensors of the block's `QuantizedWeights` by name."""
        assert self.form
        tensors = self.read_plain(device, spares_host)
        if not self._packed:
            return convert.quantized(self._spec, tensors, self.form)
        return convert.with_biases(self._spec, self._packed.read(device), tensors)

    def _tensor(self, target: str, device: torch.device, spares_host: bool) -> Tensor:
        """Read one of the model's tensors from the checkpoint. For a quantised weight, return a meta tensor."""
        contents, own = self._contents, self._contents.names.own[target]
        if target not in self._plain:
            return own

        def read(key: str) -> Tensor:
            return contents.entries[key][...].to(device) if spares_host else contents.entries[key][...]

        tensor = contents.names.converted(target, contents.keys_of(target), read)
        return convert.laid_out(tensor.to(device, own.dtype), own)

    def _check_plain(self, target: str) -> None:
        """Record which checkpoint keys load into the model's unquantised tensor `target`, and check them.

        Raises `ValueError` if they are missing or give another shape.
        """
        contents, own = self._contents, self._contents.names.own[target]
        if not (keys := contents.keys_of(target)):
            raise ValueError(f"{target} is missing")
        self._taken += keys
        try:
            shape = contents.names.converted(target, keys, lambda key: own.new_empty(contents.entries[key].shape)).shape
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{target} cannot be made of the checkpoint's tensors: {error}") from None
        if shape != own.shape:
            raise ValueError(f"{target} has shape {list(shape)} in the checkpoint; expected {list(own.shape)}")

    def _rows(self, matmul: Matmul, name: str, projection: Projection) -> list[ProjectionRows | None]:
        """Return, for each expert, the checkpoint weight and the slice of its outputs that hold gate, up or down.

        An expert's entry is None if its weight is not quantised. Raises `ValueError` if a weight is missing.
        """
        spec, contents = self._spec, self._contents
        targets = spec.group(self._targets)[projection.weight.operand]
        by_role = self._rows_by_role(matmul, name, targets[0].rpartition(".")[0]) if len(targets) == 1 else None
        if by_role:
            return by_role
        result: list[ProjectionRows | None] = []
        for target in targets:
            if not (keys := contents.keys_of(target)):
                raise ValueError(f"{target} is missing")
            self._taken += keys
            result += self._rows_of_tensor(matmul, projection, target, keys)
        return result

    def _rows_of_tensor(
        self, matmul: Matmul, projection: Projection, target: str, keys: list[str]
    ) -> list[ProjectionRows | None]:
        """Return the checkpoint weight and slice that hold a projection, for each expert in the tensor `target`.

        `keys` are those that load into `target`. An expert's entry is None if its weight is not quantised.
        """
        spec, contents, place = self._spec, self._contents, self._contents.places[keys[0]]
        experts = [None] if spec.operands[projection.weight.operand].per_expert else range(spec.experts)
        is_apart, parts = place.expert(keys[0]) is not None, place.part[1]
        by_place = {(contents.places[key].expert(key), contents.places[key].part[0]): key for key in keys}
        if is_apart:
            _check_all_experts(by_place, spec.experts, parts, target)
        if not any(contents.is_quantised(key) for key in keys):
            return [None] * len(experts)
        axes = axes_of(spec, matmul, projection.weight, target)
        part, rest = divmod(axes.chosen.start, outputs := axes.outputs // parts)
        if not place.keeps_rows or (parts > 1 and (rest, axes.chosen.step, outputs) != (0, 1, matmul.width)):
            raise ValueError(f"{keys[0]} is quantised, and transformers reorders it on its way into {target}")
        result: list[ProjectionRows | None] = []
        for expert in experts:
            if (key := by_place.get((expert if is_apart else None, part))) is None:
                raise ValueError(f"a part of {target} is missing")
            stack, index = ([], None) if is_apart or expert is None else ([spec.experts], expert)
            transposed = axes.is_transposed
            if "Transpose" in place.operations and key in contents.entries:  # as transformers decides it
                transposed ^= contents.entries[key].shape != contents.names.own[target].shape
            reader, chosen = contents.reader(key, transposed), axes.chosen if parts == 1 else slice(None)
            result.append(rows_in(reader, index, (*stack, outputs, matmul.size_k), chosen) if reader else None)
        return result

    def _rows_by_role(self, matmul: Matmul, name: str, owner: str) -> list[ProjectionRows | None] | None:
        """Return each expert's checkpoint weight and slice for gate, up or down, under quantisers' per-expert keys.

        Quantisers use such keys even where 16-bit checkpoints stack the experts. Return None if no quantised weight
        lies under them.
        """
        contents, width = self._contents, matmul.width
        is_joined = matmul.is_first and bool(contents.keys_of(role_key(owner, 0, "gate_up")))
        role, start = ("gate_up", width * (name == "up")) if is_joined else (name, 0)
        found = [contents.keys_of(role_key(owner, expert, role)) for expert in range(self._spec.experts)]
        if not any(keys and contents.is_quantised(keys[0]) for keys in found):
            return None
        result: list[ProjectionRows | None] = []
        for expert, keys in enumerate(found):
            if not keys:
                raise ValueError(f"{role_key(owner, expert, role)} is missing")
            self._taken += keys
            reader, shape = contents.reader(keys[0]), (width * (1 + is_joined), matmul.size_k)
            result.append(rows_in(reader, None, shape, slice(start, start + width)) if reader else None)
        return result


def _check_all_experts(keys: dict[tuple[int | None, int], str], experts: int, parts: int, target: str) -> None:
    for (expert, _), key in keys.items():
        if expert is None or expert >= experts:
            raise ValueError(f"{key} belongs to none of the model's {experts} experts")
    for expert, part in ((expert, part) for part in range(parts) for expert in range(experts)):
        if (expert, part) not in keys:
            like = next((key for (_, own), key in keys.items() if own == part), None)
            name = with_expert(like, expert) if like else f"a part of {target}"
            raise ValueError(f"{name} is missing")
