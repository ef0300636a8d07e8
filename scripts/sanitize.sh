#!/usr/bin/env bash
# Runs the core's tests under AddressSanitizer with UBSan (`address`) and under ThreadSanitizer (`thread`), and
# fuzzes the frame decoder for FUZZ_SECONDS (`fuzz`). With no argument, all three. Needs `scripts/setup.sh --tests`.
# GTEST_FILTER picks tests.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/packages.sh
export PATH=$PWD/.venv/bin:$PATH

sanitized() {
  cmake -S . -B "build/$1" -G Ninja --log-level=WARNING -DVICEROY_PYTHON=OFF -DVICEROY_TESTS=ON \
    "-DPython_EXECUTABLE=$PWD/.venv/bin/python" "-DCMAKE_CXX_FLAGS=-O1 -g1 -Wno-tsan -fsanitize=$2 -fno-sanitize-recover=all" >/dev/null
  cmake --build "build/$1" --parallel "$(nproc)"
  # GCC's sanitizers cannot cope with the address randomisation of recent kernels.
  setarch --addr-no-randomize "build/$1/core_tests" --gtest_brief=1
}

fuzz() {
  need "clang 22" clang-22 command -v clang++-22
  need libFuzzer libclang-rt-22-dev sh -c 'ls "$(clang++-22 -print-resource-dir)"/lib/*/libclang_rt.fuzzer*'
  mkdir -p build/fuzz/corpus
  clang++-22 -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Icore -o build/fuzz/frames \
    tests/fuzz/frames.cpp core/base/error.cpp core/net/{frame,socket,segment}.cpp core/host/reliable_channel.cpp
  build/fuzz/frames -max_total_time="${FUZZ_SECONDS:-60}" -max_len=512 -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=build/fuzz/ build/fuzz/corpus
}

[ $# -gt 0 ] || set -- address thread fuzz
for suite; do
  case $suite in
    address) sanitized address address,undefined ;;
    thread) sanitized thread thread ;;
    fuzz) fuzz ;;
    *) echo "usage: $0 [address] [thread] [fuzz]" >&2 && exit 2 ;;
  esac
done
