# Every image. From the repository's root:
#   docker build -f deploy/docker/Dockerfile --build-arg IMAGE=cuda -t shardline-cuda .
# IMAGE names one of the stages below, whose arguments tell the last stage what to install.
ARG IMAGE=cpu

FROM python:3.12-bookworm AS wheel
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src && cp /src/constraints.txt /wheel

FROM python:3.12-slim-bookworm AS slim

FROM slim AS router
ARG RUN_AS=65532:65532

FROM slim AS cpu
ARG EXTRAS=[shard]
ARG CONSTRAINTS=/wheel/constraints.txt
ARG PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu

# PyPI's torch brings the CUDA libraries. Triton needs a C compiler when it runs.
FROM cpu AS cuda
ARG PIP_EXTRA_INDEX_URL=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# Intel publishes its GPU drivers for Ubuntu.
FROM ubuntu:24.04 AS xpu
ARG EXTRAS=[shard]
ARG CONSTRAINTS=/wheel/constraints.txt
ARG PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/xpu
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gpg-agent software-properties-common \
    && add-apt-repository --yes ppa:kobuk-team/intel-graphics \
    && apt-get install --yes --no-install-recommends g++ intel-ocloc intel-opencl-icd libze-dev \
       libze-intel-gpu1 libze1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

FROM slim AS tpu
ARG EXTRAS=[tpu]
ARG PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
ENV PJRT_DEVICE=TPU

# AWS's images hold a runtime, a compiler and a torch that match.
FROM public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk2.27.1-ubuntu24.04 AS neuron
ARG EXTRAS=[neuron]
ARG PIP_EXTRA_INDEX_URL=https://pip.repos.neuron.amazonaws.com

# The last SDK with transformers-neuronx.
FROM public.ecr.aws/neuron/pytorch-inference-neuronx:2.7.0-neuronx-py310-sdk2.25.0-ubuntu22.04 AS neuron-legacy
ARG EXTRAS=[neuron-legacy]
ARG PIP_EXTRA_INDEX_URL=https://pip.repos.neuron.amazonaws.com

FROM ${IMAGE}
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint "${CONSTRAINTS:-/dev/null}" \
    "$(echo /wheel/*.whl)${EXTRAS:-}"
# Everything that is written goes to /data or /tmp, so the rest may be read-only. USER is for
# libraries that look up the name of a user id that has none.
ENV HF_HOME=/data \
    SHARDLINE_CACHE_DIR=/data/shardline \
    NEURON_COMPILE_CACHE_URL=/tmp/neuron-compile-cache \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HOME=/tmp \
    USER=shardline
WORKDIR /tmp
# Root, but for the router: SageMaker expects it, and root owns the volumes that TGI has filled.
# hadolint ignore=DL3066
USER ${RUN_AS:-0:0}
ENTRYPOINT ["shardline-entrypoint"]
