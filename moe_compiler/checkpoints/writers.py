"""Writers for the standard checkpoint layouts of a quantised weight, one class for each layout."""

from __future__ import annotations

import json
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir import formats
from ..lowering.ir.formats import BLOCK, Format
from ..quantization.coded import Coded
from .readers import E4M3, E8M0, NF4_STATE

Tensors = dict[str, Tensor]


def paired(codes: Tensor, multiple: int = 2) -> Tensor:
    """Pack 4-bit codes two to a byte, low nibble first, after padding the last axis to a multiple of `multiple`."""
    codes = F.pad(codes, (0, -codes.shape[-1] % multiple))
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


class Writer:
    """The base class of writers, which give a matrix's tensors in one layout and the config that describes them."""

    def __init__(self, form: Format, dtype: torch.dtype) -> None:
        self.form, self.dtype = form, dtype

    def tensors(self, key: str, matrix: Coded) -> Tensors:
        """Return a quantised matrix's tensors by their checkpoint keys. `key` is its key in a 16-bit checkpoint."""
        raise NotImplementedError

    def config(self, skipped: list[str]) -> dict[str, Any]:
        """Return the `quantization_config` for this layout. `skipped` names the layers that are not quantised."""
        raise NotImplementedError

    def is_misread(self, width: int, depth: int) -> bool:
        """Tell whether transformers would silently load matrices `[width, depth]` wrongly when it stacks the experts.

        It guesses the size of a group from the tensors' shapes.
        """
        return 0 < self.form.group < depth and depth % self.form.group != 0

    def _whole_groups(self, key: str, matrix: Coded) -> None:
        if (depth := matrix.codes.shape[1]) % (self.form.group or depth):
            raise ValueError(f"{key} has {depth} inputs, and checkpoints of {self.form.label} need whole groups")


class Fp8Blocks(Writer):
    """Writes DeepSeek-V3's layout: e4m3 values, with a `_scale_inv` for each 128 x 128 block."""

    def is_misread(self, width: int, depth: int) -> bool:
        is_ragged = self.form.storage == formats.FP8_GROUP or (width > BLOCK and width % BLOCK != 0)
        return is_ragged or super().is_misread(width, depth)

    def tensors(self, key: str, matrix: Coded) -> Tensors:
        scales = matrix.scales[::BLOCK]
        if not torch.equal(scales.repeat_interleave(BLOCK, 0)[: len(matrix.scales)], matrix.scales):
            raise ValueError(f"{key} has scales that do not make blocks of {BLOCK} outputs")
        return {key: matrix.codes, f"{key}_scale_inv": scales.float()}

    def config(self, skipped: list[str]) -> dict[str, Any]:
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        scales = {"scale_fmt": "ue8m0"} if self.form.power_of_two else {}
        return {**settings, **scales, "weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": skipped}


class DeepSeekFp4(Fp8Blocks):
    """Writes DeepSeek-V4's MXFP4 experts: two codes in each int8, with e8m0 scales, under an fp8 config."""

    def tensors(self, key: str, matrix: Coded) -> Tensors:
        self._whole_groups(key, matrix)
        return {
            key: paired(matrix.codes).view(torch.int8),
            f"{key.removesuffix('weight')}scale": matrix.scales.view(E8M0),
        }

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return super().config(skipped) | {"scale_fmt": "ue8m0"}


class GptOss(Writer):
    """Writes gpt-oss's MXFP4 `_blocks` and `_scales`, which the caller stacks under the model's own parameter's key."""

    def tensors(self, key: str, matrix: Coded) -> Tensors:
        self._whole_groups(key, matrix)
        return {f"{key}_blocks": paired(matrix.codes).unflatten(1, (-1, 16)), f"{key}_scales": matrix.scales}

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": skipped}


class CompressedTensors(Writer):
    """Writes compressed-tensors' layouts, for every format that has no other writer."""

    @property
    def _is_packed(self) -> bool:
        is_int8 = not self.form.storage.dtype.is_floating_point and not self.form.quantizes_tokens
        return self.form.storage.is_packed or is_int8

    def is_misread(self, width: int, depth: int) -> bool:
        has_fp8_groups = self.form.storage in (formats.FP8_BLOCK, formats.FP8_GROUP)
        drops_scales = self.form.storage.has_global_scales
        return has_fp8_groups or drops_scales or super().is_misread(width, depth)

    def tensors(self, key: str, matrix: Coded) -> Tensors:
        storage, scale = self.form.storage, f"{key}_scale"
        if not self._is_packed:
            return {key: matrix.codes, scale: matrix.scales}
        if storage.table:
            self._whole_groups(key, matrix)
            if matrix.global_scales is None:
                return {f"{key}_packed": paired(matrix.codes), scale: matrix.scales}
            factor = {f"{key}_global_scale": (inverse := 1 / matrix.global_scales[0])}
            if not torch.equal(1 / inverse, matrix.global_scales[0]):
                raise ValueError(f"{key} has a global scale that would be rounded if it were saved as a divisor")
            return {f"{key}_packed": paired(matrix.codes), scale: matrix.scales.view(E4M3), **factor}
        packed = paired(matrix.codes) if storage.is_packed else matrix.codes.view(torch.uint8) ^ 0x80
        tensors = {f"{key}_packed": F.pad(packed, (0, -packed.shape[1] % 4)).view(torch.int32), scale: matrix.scales}
        if matrix.zeros is not None:
            zeros = paired((matrix.zeros.T + 8).to(torch.uint8), 8)  # a single group leaves it with an odd stride
            tensors[f"{key}_zero_point"] = zeros.flatten().view(torch.int32).view(len(zeros), -1).T
        return tensors | {f"{key}_shape": torch.tensor(matrix.codes.shape, device="cpu")}

    def config(self, skipped: list[str]) -> dict[str, Any]:
        form, storage = self.form, self.form.storage
        is_float = bool(storage.table) or storage.dtype.is_floating_point
        kind = "float" if is_float else "int"
        packing = f"{storage.name}-pack" if storage.table else "pack" if self._is_packed else kind
        strategy = "tensor_group" if storage.has_global_scales else "group" if form.group else "channel"
        shared = {"num_bits": storage.bits, "type": kind, "symmetric": not storage.has_zeros}
        weights = {**shared, "strategy": strategy, "group_size": form.group or None, "dynamic": False}
        weights |= {"scale_dtype": str(E4M3 if storage.has_global_scales else torch.uint8)} if storage.table else {}
        has_8_bit_tokens = form.quantizes_tokens and not storage.is_packed  # beside 4-bit weights, none are read back
        tokens = {**shared, "strategy": "token", "dynamic": True} if has_8_bit_tokens else None
        group = {
            "targets": ["Linear"],
            "weights": weights,
            "input_activations": tokens,
            "format": f"{packing}-quantized",
        }
        return {
            "quant_method": "compressed-tensors",
            "format": group["format"],
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": skipped,
        }


class ModelOpt(Writer):
    """Writes NVIDIA ModelOpt's NVFP4 layout, whose global scale multiplies, as ours does."""

    def is_misread(self, width: int, depth: int) -> bool:
        return True  # transformers skips a method that it does not know

    def tensors(self, key: str, matrix: Coded) -> Tensors:
        self._whole_groups(key, matrix)
        assert matrix.global_scales is not None
        scales = {f"{key}_scale": matrix.scales.view(E4M3), f"{key}_scale_2": matrix.global_scales[0, 0]}
        return {key: paired(matrix.codes), **scales}

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": self.form.group, "ignore": skipped}


class Bitsandbytes(Writer):
    """Writes bitsandbytes' NF4 layout, with unquantised scales."""

    def is_misread(self, width: int, depth: int) -> bool:
        return True  # transformers has no stacks of NF4 weights, and some releases do not check their shapes

    def tensors(self, key: str, matrix: Coded) -> Tensors:
        depth, dtype = matrix.codes.shape[1], str(self.dtype).removeprefix("torch.")
        size = math.gcd(self.form.group, depth)  # its blocks run on across rows, so a row must end with one
        if size % formats.NF4.group_step:
            raise ValueError(f"{key} has {depth} inputs, and checkpoints of nf4 need a multiple of 32")
        matrix = matrix.regrouped(self.form.group or depth, size)
        state = {"quant_type": "nf4", "blocksize": size, "dtype": dtype, "shape": list(matrix.codes.shape)}
        return {
            key: paired(matrix.codes.reshape(-1, 2).flip(1)),
            f"{key}.absmax": matrix.scales.flatten(),
            f"{key}.quant_map": torch.tensor(formats.NF4.table, dtype=torch.float32, device="cpu"),
            key + NF4_STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu"),
        }

    def config(self, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": str(self.dtype).removeprefix("torch."),
            "llm_int8_skip_modules": skipped,
        }


def writers_for(form: Format, dtype: torch.dtype, config: Any, method: str | None) -> list[Writer]:
    """Return the writers for experts of this format, in a model with this dtype and this transformers config.

    A later one is for weights that those before it cannot hold exactly. `method` is the `quant_method` of the
    checkpoint that the model was loaded from, if any.
    """
    kinds: list[type[Writer]] = [CompressedTensors]
    if form.storage in (formats.FP8_BLOCK, formats.FP8_GROUP):
        kinds = [Fp8Blocks, CompressedTensors]
    elif form.storage == formats.NF4:
        kinds = [Bitsandbytes]
    elif form.storage == formats.NVFP4:
        kinds = [ModelOpt, CompressedTensors] if method == "modelopt" else [CompressedTensors, ModelOpt]
    elif form.storage == formats.MXFP4 and config.model_type == "gpt_oss":
        kinds = [GptOss]
    elif form.storage == formats.MXFP4 and getattr(config, "expert_dtype", None) == "fp4":
        kinds = [DeepSeekFp4]
    return [kind(form, dtype) for kind in kinds]
