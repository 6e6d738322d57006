#!/usr/bin/env bash
# Build the CPU kernels with Clang, and for 64-bit Arm, and run their tests on each build. The Arm
# tests run under qemu-user, on an Arm Python and an Arm torch.
# Needs micromamba, and Debian's clang, gcc-aarch64-linux-gnu and qemu-user.
set -euo pipefail
root=$PWD arm=$PWD/.tools/arm

if [ ! -e "$arm/installed" ]; then
  rm -rf "$arm"
  micromamba create --yes --prefix "$arm" --platform linux-aarch64 --channel conda-forge python=3.13
  install=(.venv/bin/pip install --quiet --target "$arm/site" --python-version 3.13
    --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
  "${install[@]}" --no-deps torch==2.9.1  # pip would choose its dependencies for this machine
  "${install[@]}" msgspec numpy psutil pytest pytest-timeout setuptools sympy typing-extensions
  touch "$arm/installed"
fi

# NAME COMPILER PYTHON...
check() {
  local copy=$root/.tools/builds/$1 compiler=$2
  shift 2
  rm -rf "$copy" && mkdir -p "$copy"
  tar --exclude '*.so' -c setup.py pyproject.toml README.md shard router deploy proto tests |
    tar -x -C "$copy"
  ln -s "$root/.tools" "$copy"
  cd "$copy"
  export PYTHONPATH=$copy/shard:${PYTHONPATH:-} OMP_WAIT_POLICY=passive
  CC=$compiler LDSHARED="$compiler -shared" "$@" setup.py --quiet build_ext --inplace
  "$@" -m pytest --noconftest -o addopts= --quiet --timeout 1200 tests/shard/test_kernels.py ${ARGS:-}
}

for build in ${BUILDS:-clang arm arm-clang}; do
  emulated=(qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu "$arm/bin/python3.13")
  case $build in
    clang) (check clang clang "$root/.venv/bin/python") ;;
    arm) (PYTHONPATH=$arm/site check arm aarch64-linux-gnu-gcc "${emulated[@]}") ;;
    arm-clang) (PYTHONPATH=$arm/site check arm-clang "clang --target=aarch64-linux-gnu" "${emulated[@]}") ;;
    *) echo "BUILDS may have clang, arm and arm-clang, not $build." >&2 && exit 2 ;;
  esac
done
