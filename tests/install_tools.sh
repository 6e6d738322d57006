#!/usr/bin/env bash
# Put what the tests need beyond .venv into .tools: grpcurl, SIMDe's headers for testing the
# AVX-512 kernels on any x86 CPU, and the libraries that write quantised checkpoints. A test whose
# tool cannot be had is skipped, and fails in CI.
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

if [ ! -d .tools/python/awq ] || [ ! -d .tools/python/auto_gptq ]; then
  # Both are retired and pin an old stack, so they go apart, and the tests use only their packers.
  install=".venv/bin/pip install --quiet --no-deps --target .tools/python"
  { $install --no-build-isolation autoawq==0.2.9 &&
    $install --only-binary :all: --python-version 3.11 auto-gptq==0.7.1; } ||
    echo "Could not install AutoAWQ and AutoGPTQ." >&2
fi

if [ ! -d .tools/python/modelopt ]; then
  # Of its many dependencies, its packer needs only these.
  .venv/bin/pip install --quiet --no-deps --target .tools/python nvidia-modelopt==0.49.0 &&
    .venv/bin/pip install --quiet omegaconf nvidia-ml-py "pulp<4" ||
    echo "Could not install ModelOpt." >&2
fi
