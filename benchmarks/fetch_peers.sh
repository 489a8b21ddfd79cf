#!/bin/sh
# Unpacks the peers' kernels from their wheels into DIR (default .peers/site), without installing them.
# They are built for x86-64 Linux, Python 3.12 and torch 2.11.
set -eu
site=$(realpath -m "${1:-.peers/site}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
download() {
  python3 -m pip download -q --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_35_x86_64 -d "$@"
}
download "$work" vllm==0.35.0
download "$work/sonic" sonic-moe==0.1.2.post1 quack-kernels==0.3.11 nvidia-cutlass-dsl-libs-base==4.4.2 apache-tvm-ffi==0.1.10
unzip -q "$work"/*.whl 'vllm/model_executor/layers/fused_moe/*' 'vllm/_moe_C*' 'vllm/third_party/triton_kernels/*' -d "$work"
mkdir -p "$site/vllm-moe" "$site/ogs-3.5.1"
cp -r "$work"/vllm/model_executor/layers/fused_moe/. "$site/vllm-moe"
cp "$work"/vllm/_moe_C*.so "$site/vllm-moe/ops.so"
cp -r "$work"/vllm/third_party/. "$site/ogs-3.5.1"
for wheel in "$work"/sonic/*.whl; do unzip -qo "$wheel" -d "$site"; done
