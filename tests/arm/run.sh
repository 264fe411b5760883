#!/bin/sh
# run.sh FOLDER [PYTEST ARGUMENTS] builds the package for Arm in FOLDER, and tests its kernels on emulated processors.
set -eu
folder=$(realpath "$1")
shift
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$folder/lib:$folder/packages" OPENBLAS_NUM_THREADS=1
export QEMU_CPU=neoverse-n1 QEMU_LD_PREFIX="$folder/root"

# It gives itself as `sys.executable`, so that child processes are emulated too.
python=$folder/python
printf '#!/bin/sh\nexec qemu-aarch64 -0 "$0" "$PYTHONHOME/bin/python3" "$@"\n' >"$python"
chmod +x "$python"

expect_levels() {
    levels=$(QEMU_CPU=$1 "$python" -c 'from slotserve.backends.cpu.library import built_levels; print(*built_levels())')
    echo "$1: $levels"
    [ "$levels" = "$2" ]
}

# That Python names the cross compiler as its own, which then runs natively.
mkdir -p "$folder/lib"
CPPFLAGS="-idirafter $folder/root/usr/include" "$python" setup.py --quiet \
    egg_info --egg-base "$folder/lib" build --build-lib "$folder/lib" --build-temp "$folder/objects"

expect_levels cortex-a72 portable
expect_levels neoverse-n1 "dotprod portable"
"$python" -m pytest -p no:cacheprovider \
    tests/backends/cpu/test_codes.py tests/backends/cpu/test_packing.py tests/backends/cpu/test_panels.py \
    tests/release/test_seeds.py "$@"
