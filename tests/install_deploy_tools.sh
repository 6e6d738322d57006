#!/usr/bin/env bash
# Put kubectl, docker-compose, bubblewrap and Prometheus into .tools, for `make test-deploy`. With
# the argument `images`, also install buildah and debootstrap, which need root. A test whose tool
# cannot be had is skipped, and fails in CI.
set -u
mkdir -p .tools

if [ ! -x .tools/deploy/bin/kubectl ]; then
  micromamba create --quiet --yes --prefix "$PWD/.tools/deploy" --channel conda-forge \
    kubernetes-client docker-compose bubblewrap ||
    echo "Could not install kubectl, docker-compose and bubblewrap." >&2
fi

if [ ! -x .tools/usr/bin/promtool ]; then
  # Unpacked, not installed, so that this needs no root and starts no service.
  (
    cd .tools &&
      { apt-get download prometheus || { apt-get update && apt-get download prometheus; }; } &&
      dpkg --extract prometheus_*.deb .
  ) || echo "Could not install promtool." >&2
fi

if [ "${1:-}" = images ] && ! { command -v buildah && command -v debootstrap; } >/dev/null; then
  { apt-get update && apt-get install --yes --no-install-recommends buildah debootstrap; } ||
    echo "Could not install buildah and debootstrap." >&2
fi
