#!/usr/bin/env bash
# Builds the source package of the last commit, and from it a manylinux_2_28 wheel for PYTHON, into dist/.
# It needs micromamba, for conda-forge's compiler and its sysroot of glibc 2.28.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/build/manylinux
[ -d "$tools" ] || micromamba create -qy -p "$tools" --override-channels -c conda-forge \
  'gxx_impl_linux-64=13' 'sysroot_linux-64=2.28' 'openssl=3'
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet . "$work/source"
"${PYTHON:-python3}" -m venv "$work/env"
"$work/env/bin/pip" --disable-pip-version-check --quiet install build auditwheel patchelf
export PATH=$work/env/bin:$PATH

# The C++ library is linked in and hidden, so that neither an old system's nor torch's matters.
CXX=$tools/bin/x86_64-conda-linux-gnu-g++ \
  LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
  CMAKE_ARGS="-DOPENSSL_ROOT_DIR=$tools -DCMAKE_REQUIRE_FIND_PACKAGE_OpenSSL=ON -DCMAKE_IGNORE_PREFIX_PATH=/usr" \
  python -m build --outdir "$work/built" "$work/source"
LD_LIBRARY_PATH=$tools/lib auditwheel repair --plat manylinux_2_28_x86_64 --only-plat -w dist "$work"/built/*.whl
cp "$work"/built/*.tar.gz dist
ls -l dist
[ -z "$(find dist -name '*.whl' -size +10000000c)" ] || { echo "A wheel is over 10 MB" >&2; exit 1; }
