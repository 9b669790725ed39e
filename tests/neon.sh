#!/bin/sh
# Runs the tests of the CPU kernels on their NEON path, under qemu-user. Its one argument is a folder for an Arm Python.
# It needs micromamba, and Debian's qemu-user and gcc-aarch64-linux-gnu.
set -eu
arm=$(realpath -m "$1")
cd "$(dirname "$0")/.."
if [ ! -e "$arm/ready" ]; then
    micromamba create --quiet --yes --platform linux-aarch64 --prefix "$arm" --channel conda-forge python=3.11 libstdcxx
    .venv/bin/pip install --quiet --upgrade --no-compile --only-binary :all: --python-version 3.11 \
        --target "$arm/lib/python3.11/site-packages" --constraint constraints.txt \
        $(seq -f '--platform manylinux_2_%g_aarch64' 17 28) --platform manylinux2014_aarch64 \
        torch transformers peft pytest hypothesis scipy pillow
    touch "$arm/ready"
fi
# qemu looks here first for every file. torch does not start without these two descriptions of an Arm CPU.
root=$arm/root
mkdir -p "$root/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$root/lib"
for cpu in $(seq 0 $(($(nproc --all) - 1))); do
    mkdir -p "$root/sys/devices/system/cpu/cpu$cpu/regs/identification"
    echo 0x00000000413fd0c1 >"$root/sys/devices/system/cpu/cpu$cpu/regs/identification/midr_el1"
    printf 'processor\t: %s\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$cpu"
    printf 'CPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n'
done >"$root/proc/cpuinfo"
CC=aarch64-linux-gnu-gcc PYTHONPATH=src qemu-aarch64 -cpu neoverse-n1 -L "$root" "$arm/bin/python3.11" \
    -m pytest -q tests/kernels/test_simd.py tests/llm/test_cpu_backend.py
