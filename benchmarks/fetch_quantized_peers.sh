#!/bin/sh
# Does what fetch_peers.sh does, and adds the quantised peers to DIR (default .peers/site). Needs no GPU.
set -eu
here=$(dirname "$(realpath "$0")")
. "$here/fetch_peers.sh"  # leaves $site, `download`, and vLLM's wheel in $work
cd "$work"

utils=vllm/model_executor/layers/quantization/utils
unzip -qjo vllm-*.whl "$utils/marlin_utils*.py" "$utils/fp8_utils.py" "$utils/humming/activation.py" \
  vllm/scalar_type.py -d "$site/vllm-quant"
unzip -q vllm-*.whl 'vllm/third_party/deep_gemm/*'
cp -r vllm/third_party/deep_gemm "$site"

download qlora grouped-nf4-gemm==0.51.0 experts4bit-qlora==0.58.1
for wheel in qlora/*.whl; do unzip -qo "$wheel" -d "$site/qlora"; done

download more --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
  humming-kernels==0.1.20 nvidia-cuda-nvcc==13.0.88 'nvidia-cuda-cuobjdump>=13'
unzip -qo more/humming_kernels-*.whl 'humming/*' -d "$site"
for wheel in more/nvidia_cuda_*.whl; do unzip -qjo "$wheel" '*/bin/*' -d bin; done
chmod +x bin/*
PATH="$work/bin:$PATH" python3 -I "$here/quantized/compile_marlin.py" "$site/vllm-moe/ops.so"
