"""Lists the keys that each method's `quantization_config` may have. Any other could change what its tensors mean.

A key is either read, by `schemes.py`, or harmless: it tells how the weights were calibrated, which kernels another
library should use, or something that the tensors' own keys, dtypes and shapes tell too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Keys:
    """Lists the keys that one object in a `quantization_config` may have, separated by spaces."""

    read: str = ""
    harmless: str = ""

    def __or__(self, other: Keys) -> Keys:
        return Keys(f"{self.read} {other.read}", f"{self.harmless} {other.harmless}")

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raise `ValueError` if `settings` has another key, unless its value is null or empty."""
        known = {"quant_method", *self.read.split(), *self.harmless.split()}
        for key, value in settings.items():
            if key not in known and value not in (None, {}, [], ()):
                raise ValueError(
                    f"quantization_config: {key}={value!r:.80} is not supported, and may change what the tensors mean"
                )


_GPTQ_MODEL = Keys(
    read="bits group_size desc_act dynamic format checkpoint_format method meta pack_dtype",
    harmless="lm_head pack_impl",
)
_CALIBRATION = Keys(
    harmless="act_group_aware batch_size block_name_to_quantize cache_block_outputs damp_auto_increment damp_percent "
    "dataset hyb_act model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block "
    "modules_in_block_to_quantize mse pad_token_id tokenizer true_sequential"
)
_KERNELS = Keys(
    harmless="disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse use_cuda_fp16 "
    "use_exllama"
)
# AutoRound writes these under `gptq` and `awq` too. Its `act_` settings have no effect while `act_bits` is 16.
_AUTO_ROUND = Keys(
    read="act_bits data_type provider",
    harmless="act_data_type act_dynamic act_group_size act_sym amp autoround_version enable_alg_ext "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters "
    "low_gpu_mem_usage lr minmax_lr model_free n_samples nsamples quant_block_list scale_dtype seqlen "
    "static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity supported_types "
    "to_quant_block_names train_bs",
)
INTEGER_LAYER = Keys(read="bits group_size sym desc_act static_groups") | _AUTO_ROUND | _CALIBRATION
_INTEGERS = Keys(read="backend modules_to_not_convert") | INTEGER_LAYER | _KERNELS
GPTQ = Keys(read="is_marlin_format") | _INTEGERS | _GPTQ_MODEL
AWQ = Keys(read="version zero_point") | _INTEGERS | _GPTQ_MODEL
AUTO_ROUND = Keys(read="extra_config packing_format") | _INTEGERS

MODELOPT_LAYER = Keys(read="quant_algo group_size")
# ModelOpt derives its `config_groups` from `quant_algo` and `quantized_layers`.
MODELOPT = MODELOPT_LAYER | Keys(
    read="exclude_modules ignore moe_quant_algo quantization quantized_layers",
    harmless="config_groups kv_cache_deployment_supported kv_cache_quant_algo kv_cache_quantized_layers "
    "kv_cache_schema_version kv_cache_scheme producer",
)

FP8 = Keys(
    read="activation_scheme expert_dtype fmt ignored_layers modules_to_not_convert scale_fmt weight_block_size "
    "weight_scale_method weight_scale_semantics",
    harmless="act_per_tensor dequantize modules_to_convert weight_per_tensor",
)
FP8 |= _GPTQ_MODEL | MODELOPT

MXFP4 = Keys(read="modules_to_not_convert", harmless="dequantize")

BITSANDBYTES = Keys(
    read="bnb_4bit_quant_type llm_int8_skip_modules load_in_8bit",
    harmless="_load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_use_double_quant "
    "llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_threshold load_in_4bit",
)

COMPRESSED_TENSORS = Keys(
    read="config_groups format ignore quantization_status sparsity_config transform_config",
    harmless="dequantize global_compression_ratio kv_cache_scheme run_compressed use_optimized_inference version",
)
COMPRESSED_GROUP = Keys(read="format input_activations targets weights", harmless="output_activations")
COMPRESSED_WEIGHTS = Keys(
    read="actorder block_structure dynamic group_size num_bits strategy symmetric type",
    harmless="observer observer_kwargs scale_dtype zp_dtype",
)
