#!/usr/bin/env bash
# Put what the tests need beyond Python into .tools: grpcurl, and SIMDe's headers for testing the
# AVX-512 kernels on any x86 CPU. A test whose tool cannot be had is skipped, and fails in CI.
set -u
mkdir -p .tools

if ! command -v grpcurl >/dev/null && [ ! -x .tools/conda/bin/grpcurl ]; then
  micromamba create --quiet --yes --prefix "$PWD/.tools/conda" --channel conda-forge grpcurl ||
    echo "Could not install grpcurl." >&2
fi

if [ ! -d /usr/include/simde ] && [ ! -d .tools/usr/include/simde ]; then
  # Unpacked, not installed, so that this needs no root.
  (
    cd .tools &&
      { apt-get download libsimde-dev || { apt-get update && apt-get download libsimde-dev; }; } &&
      dpkg --extract libsimde-dev_*.deb .
  ) || echo "Could not install SIMDe." >&2
fi
