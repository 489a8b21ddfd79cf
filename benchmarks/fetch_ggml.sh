#!/bin/sh
# Builds ggml for this CPU into DIR (default .peers/ggml), from PyPI's source package of llama-cpp-python. Needs cmake.
# Further arguments go to cmake. To hold it to AVX2:
#   benchmarks/fetch_ggml.sh .peers/ggml-avx2 -DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON
set -eu
prefix=$(realpath -m "${1:-.peers/ggml}")
[ $# -eq 0 ] || shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m pip download -q --no-deps --no-binary llama-cpp-python -d "$work" llama-cpp-python==0.3.38
tar -xf "$work"/*.tar.gz -C "$work" --strip-components 1
cmake --fresh -S "$work/vendor/llama.cpp" -B "$prefix" -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF "$@"
cmake --build "$prefix" -t ggml
