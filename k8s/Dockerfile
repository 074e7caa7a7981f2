# One image for every pod. From the repository's root:
#   docker build -f k8s/Dockerfile -t REGISTRY/kimi-serve:0.2.0 .
# vLLM's PyTorch needs CUDA 13 (driver 580 or later). The `devel` image has nvcc, for the kernels
# that are compiled when a model first loads.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Triton needs a C compiler and Python's headers, KubeRay's probes call wget, and NCCL uses the
# verbs libraries for RDMA.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
       build-essential ca-certificates ibverbs-providers libibverbs1 ninja-build python3-dev \
       python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/kimi-serve
ENV PATH=/opt/kimi-serve/venv/bin:$PATH
COPY pyproject.toml requirements.lock README.md ./
RUN python3 -m venv venv && venv/bin/pip install --no-cache-dir uv \
    && venv/bin/uv pip install --python venv --no-cache --compile-bytecode -c requirements.lock -r pyproject.toml

# FlashInfer's precompiled kernels, which every new pod would otherwise compile or download. For a
# smaller image, name your GPUs' architecture: --build-arg FLASHINFER_OPTIONS="--sm sm90a"
ARG FLASHINFER_OPTIONS=
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels $FLASHINFER_OPTIONS

COPY app app
COPY configs configs
COPY loadtest loadtest
RUN venv/bin/uv pip install --python venv --no-cache --compile-bytecode --no-deps . && rm -r app configs

# The base image's user `ubuntu`.
USER 1000:1000
WORKDIR /home/ubuntu
