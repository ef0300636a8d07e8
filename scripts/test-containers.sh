#!/usr/bin/env bash
# Builds the container recipes with Buildah, and trains through kills in the NVIDIA image, on CPUs. It needs root and
# 25 GB of disk, but no registry: Debian with its own Python stands in for the recipes' base images.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/packages.sh
need Buildah buildah command -v buildah
need debootstrap debootstrap command -v debootstrap
mkdir -p build
work=$(mktemp -d "$PWD/build/containers-XXXX")
buildah() { command buildah --root "$work/images" --runroot "$work/state" "$@"; }
trap 'buildah rm --all >/dev/null; rm -rf --one-file-system "$work"' EXIT
export BUILDAH_ISOLATION=chroot

base=$(buildah from scratch)
root=$(buildah mount "$base")
debootstrap --variant=minbase --include=python3-dev,python3-venv,ca-certificates bookworm "$root" >/dev/null
chroot "$root" python3 -m venv /usr/local
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/host.crt"
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env PIP_CERT=/etc/host.crt "$base"
buildah commit --quiet --rm "$base" base

buildah bud --file deploy/Containerfile.cuda --from localhost/base --tag cuda .
container=$(buildah from localhost/cuda)
buildah run "$container" sh -ec '
  python -c "import kubernetes, peft, torch; assert torch.version.cuda"
  viceroy train --device cpu --steps 60 --fault kill --fault-every 1 --out /tmp/run
  grep -q "\"event\": \"healed\"" /tmp/run/events.jsonl'

# PyPI has no torch for ROCm, so that recipe can run only as far as its check of torch, which must refuse this one.
if buildah bud --file deploy/Containerfile.rocm --build-arg BASE=localhost/cuda . 2>&1 | tee "$work/rocm.log"; then
  echo "The ROCm recipe took a torch for CUDA" >&2
  exit 1
fi
grep -q '^AssertionError' "$work/rocm.log"
echo "The NVIDIA image trains, and the ROCm recipe ran until its check of torch."
