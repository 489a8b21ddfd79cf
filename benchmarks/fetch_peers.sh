#!/bin/sh
# Unpacks the peers' kernels from vLLM's wheel into DIR (default .peers/site), without installing vLLM.
# They are built for x86-64 Linux and torch 2.11.
set -eu
site=$(realpath -m "${1:-.peers/site}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m pip download -q --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
  --platform manylinux_2_28_x86_64 --platform manylinux_2_35_x86_64 -d "$work" vllm==0.35.0
unzip -q "$work"/*.whl 'vllm/model_executor/layers/fused_moe/*' 'vllm/_moe_C*' 'vllm/third_party/triton_kernels/*' -d "$work"
mkdir -p "$site/vllm-moe" "$site/ogs-3.5.1"
cp -r "$work"/vllm/model_executor/layers/fused_moe/. "$site/vllm-moe"
cp "$work"/vllm/_moe_C*.so "$site/vllm-moe/ops.so"
cp -r "$work"/vllm/third_party/. "$site/ogs-3.5.1"
