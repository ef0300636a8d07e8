#!/usr/bin/env bash
# Runs the verbs path on Soft-RoCE, between two QEMU guests with two cards each, and a third link for TCP.
# The guests see this machine's files read-only, and no network but each other.
# It needs Debian and `scripts/setup.sh --tests`.
# Arguments go to pytest, so `-k WORDS` selects tests. ACCELERATOR=kvm is much faster, where it works.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/packages.sh
need QEMU qemu-system-x86 command -v qemu-system-x86_64
need "a static BusyBox" busybox-static dpkg -s busybox-static
need "the driver of Soft-RoCE" ibverbs-providers dpkg -s ibverbs-providers
need cpio cpio command -v cpio
need modprobe kmod command -v modprobe
need "the rdma command" iproute2 command -v rdma
.venv/bin/python -m compileall -q src/viceroy tests/rdma  # The guests cannot, and would compile at each start.
checkout=$PWD
work=$PWD/build/verbs
rm -rf "$work/out"
mkdir -p "$work"/{out,initrd/{bin,root}}
cd "$work"

echo '[[gnu::constructor]] static void crash() { __builtin_trap(); }' | "${CXX:-g++}" -x c++ -shared -o crashing.so -
if [ ! -d kernel ]; then
  apt-get -qq -o APT::Sandbox::User=root download "$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')"
  dpkg -x linux-image*.deb kernel
  depmod -b kernel "$(ls kernel/lib/modules)"
fi
version=$(ls kernel/lib/modules)
cp /bin/busybox initrd/bin/
for module in virtio_pci 9pnet_virtio 9p virtio_net crc32_generic rdma_rxe; do
  modprobe -d "$work/kernel" -S "$version" -D $module
done | awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r file; do
  cp "$file" initrd/
  basename "$file"
done >initrd/modules
cat >initrd/init <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /modules); do insmod "/$module"; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose root /root
mount -t 9p -o $options out /root/mnt
mount -t proc none /root/proc; mount -t sysfs none /root/sys; mount -t devtmpfs none /root/dev
mkdir /root/dev/shm; mount -t tmpfs none /root/dev/shm; mount -t tmpfs none /root/run; mount -t tmpfs none /root/var/tmp
chroot /root /bin/bash /mnt/guest.sh
echo $? >"/root/mnt/status$guest"
poweroff -f
END
chmod +x initrd/init
(cd initrd && find . | cpio -o -H newc --quiet) >initrd.img

cat >out/guest.sh <<END
set -e
export PATH=/usr/sbin:/usr/bin HOME=/run TMPDIR=/var/tmp PYTHONDONTWRITEBYTECODE=1 VERBS_GUESTS=1
ulimit -l unlimited
hostname guest\$guest
ip link set lo up
for card in 0 1 2; do
  ip link set eth\$card mtu 9000 up
  ip address add 10.78.\$card.\$guest/24 dev eth\$card
  [ \$card = 2 ] || rdma link add rxe\$card type rxe netdev eth\$card
done
cd $(printf %q "$checkout")
.venv/bin/python -m viceroy worker tcp://10.78.2.\$guest:26600 --trust-all-connections &
[ \$guest = 1 ] || wait
.venv/bin/python -m pytest --color=no -p no:cacheprovider -m heavy tests/rdma/test_guests.py ${*@Q}
END

start() {
  local guest=$1 wires=()
  for card in 0 1 2; do
    wires+=(-nic "socket,model=virtio-net-pci,mac=52:54:00:00:0$card:0$guest,udp=127.0.0.1:70$card$((3 - guest)),localaddr=127.0.0.1:70$card$guest")
  done
  exec timeout --foreground 7200 qemu-system-x86_64 -machine "accel=${ACCELERATOR:-tcg}" -cpu max -smp 1 -m 3G -nographic -no-reboot "${wires[@]}" \
    -kernel "kernel/boot/vmlinuz-$version" -initrd initrd.img -append "console=ttyS0 quiet panic=-1 mitigations=off guest=$guest" \
    -monitor "unix:monitor$guest,server,nowait" \
    -virtfs local,path=out,mount_tag=out,security_model=none \
    -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap </dev/null
}
export version
"$checkout/scripts/isolated.sh" bash -c "$(declare -f start); "'start 2 >out/guest2.log & second=$!; trap "kill $second" EXIT; (start 1)'
exit "$(cat out/status1)"
