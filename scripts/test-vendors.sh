#!/usr/bin/env bash
# Holds our declarations of HIP, CUDA and verbs against their makers' headers, loads the real HIP runtime, and
# compiles the kernels for AMD GPUs. It needs no GPU. It needs Debian, micromamba and `scripts/setup.sh`.
# ROCM_INCLUDE names the headers of another ROCm release, to check as well.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/packages.sh
need "the headers of libibverbs" libibverbs-dev has_header infiniband/verbs.h
work=$PWD/build/vendors
mkdir -p "$work"

conda() { [ -d "$work/$1" ] || micromamba create -qy -p "$work/$1" --override-channels -c conda-forge "${@:2}"; }
conda hip hip-runtime-amd=6.3.3
conda openssl --no-deps openssl=4
conda cuda --no-deps cuda-cudart-dev_linux-64 cuda-nvrtc-dev

# conda-forge's HIP has no headers, and Debian 12's are too old. Apt's state is private, so the system is left alone.
debian() (
  [ -d "$work/$1" ] && exit
  mkdir -p "$work/apt-$1"/{lists,archives}/partial
  cd "$work/apt-$1"
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >sources.list
  : >status
  apt() {
    apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/lists" \
      -o "Dir::State::status=$PWD/status" -o "Dir::Cache=$PWD" -o APT::Sandbox::User=root "$@"
  }
  apt update
  apt download libamdhip64-dev libhsa-runtime-dev
  for package in ./*.deb; do dpkg -x "$package" "$work/$1"; done
)
debian forky         # ROCm 6.4.
debian experimental  # ROCm 7.2.

check() {
  "${CXX:-g++}" -std=c++20 -fsyntax-only -Wno-deprecated-declarations -Icore ${2:+-isystem "$2"} "tests/headers/$1.cc"
  echo "$1 matches ${2:-the system header}"
}
check verbs
"${CXX:-g++}" -std=c++20 -fsyntax-only -DVICEROY_TLS -Icore -isystem "$work/openssl/include" core/net/tls.cpp
check cuda "$(echo "$work"/cuda/targets/*/include)"
for headers in "$work"/{forky,experimental}/usr/include ${ROCM_INCLUDE:-}; do check hip "$headers"; done

"${CXX:-g++}" -std=c++20 -Icore tests/headers/rocm_main.cc build/libviceroy_core.a -o "$work/rocm_main"
GPU_PLATFORM=rocm LD_LIBRARY_PATH=$work/hip/lib "$work/rocm_main" gfx90a gfx942 gfx942:sramecc+:xnack-

# That hipRTC is older than gfx950.
need "clang 22" clang-22 command -v clang++-22
"$work/rocm_main" | clang++-22 -x hip - -O3 -ffp-contract=off --cuda-device-only --offload-arch=gfx950 -nogpulib \
  "--rocm-path=$work/experimental/usr" -isystem "$work/experimental/usr/include" -include hip/hip_runtime.h -S -o "$work/gfx950.s"
[ "$(grep -c '^\s*\.amdhsa_kernel ' "$work/gfx950.s")" = 8 ] && echo "compiled for gfx950"
