# Every image. From the repository's root:
#   docker build -f deploy/docker/Dockerfile --build-arg IMAGE=cuda -t shardline-cuda .
# IMAGE names one of the stages below, whose IMAGE_ variables tell the last stage what to install.
# They are not arguments, which buildah does not hand on from one stage to the next.
ARG IMAGE=cpu
# AWS's images hold a runtime, a compiler and a torch that match. The runtime must also suit the
# host's driver: docs/deploying.md has the pairs. These suit SageMaker's.
ARG NEURON_BASE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk2.27.1-ubuntu24.04
ARG NEURON_LEGACY_BASE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.7.0-neuronx-py310-sdk2.25.0-ubuntu22.04

FROM python:3.12-bookworm AS wheel
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src && cp /src/constraints.txt /wheel

FROM python:3.12-slim-bookworm AS slim

FROM slim AS router
ENV IMAGE_USER=65532:65532

FROM slim AS cpu
ENV IMAGE_EXTRAS=[shard] \
    IMAGE_CONSTRAINTS=/wheel/constraints.txt \
    IMAGE_INDEX=https://download.pytorch.org/whl/cpu

# PyPI's torch brings the CUDA libraries. Triton needs a C compiler when it runs.
FROM cpu AS cuda
ENV IMAGE_INDEX=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# The driver is the host's. NVIDIA's container runtime adds it to an image that asks for it, and GKE
# mounts it under /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin

# Intel publishes its GPU drivers for Ubuntu.
FROM ubuntu:24.04 AS xpu
ENV IMAGE_EXTRAS=[shard] \
    IMAGE_CONSTRAINTS=/wheel/constraints.txt \
    IMAGE_INDEX=https://download.pytorch.org/whl/xpu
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
ENV IMAGE_EXTRAS=[tpu] \
    IMAGE_INDEX=https://download.pytorch.org/whl/cpu \
    PJRT_DEVICE=TPU

FROM ${NEURON_BASE} AS neuron
ENV IMAGE_EXTRAS=[neuron] \
    IMAGE_INDEX=https://pip.repos.neuron.amazonaws.com

# SDK 2.25 is the last with transformers-neuronx.
FROM ${NEURON_LEGACY_BASE} AS neuron-legacy
ENV IMAGE_EXTRAS=[neuron-legacy] \
    IMAGE_INDEX=https://pip.repos.neuron.amazonaws.com

FROM ${IMAGE}
ARG PIP_EXTRA_INDEX_URL
# Copied, since buildah cannot mount a stage that it took from its cache.
COPY --from=wheel /wheel /wheel
RUN PIP_EXTRA_INDEX_URL="${PIP_EXTRA_INDEX_URL:-${IMAGE_INDEX:-}}" \
    pip install --no-cache-dir --constraint "${IMAGE_CONSTRAINTS:-/dev/null}" \
    "$(echo /wheel/*.whl)${IMAGE_EXTRAS:-}"
# Everything that is written goes to /data or /tmp, so the rest may be read-only. USER is for
# libraries that look up the name of a user id that has none.
ENV HF_HOME=/data \
    SHARDLINE_CACHE_DIR=/data/shardline \
    NEURON_COMPILE_CACHE_URL=/tmp/neuron-compile-cache \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HOME=/tmp \
    USER=shardline
WORKDIR /tmp
# AWS's images are set up for TorchServe: a temporary folder on the root disk, a health check of
# port 8080, and a promise to listen wherever SageMaker says.
ENV TMPDIR=/tmp TEMP=/tmp
HEALTHCHECK NONE
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=false
# Root, but for the router: SageMaker expects it, and root owns the volumes that TGI has filled.
# hadolint ignore=DL3066
USER ${IMAGE_USER:-0:0}
ENTRYPOINT ["shardline-entrypoint"]
CMD []
