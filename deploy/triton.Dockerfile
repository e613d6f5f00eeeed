FROM nvcr.io/nvidia/tritonserver:26.10-py3 AS base

# gcc compiles our kernels on first use, and those for a GPU need Python's headers.
# An environment of our own keeps pip away from the system's packages. Triton's Python stub adopts it, because it is
# first on the PATH. The base's PYTHONPATH would put its DALI backend's packages, and the working folder, before ours.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/despina
ENV PATH=/opt/despina/bin:$PATH PYTHONPATH=""

COPY constraints.txt deploy/requirements-triton.txt /tmp/
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt --requirement /tmp/requirements-triton.txt

# A new volume takes its owner from these folders.
RUN useradd --create-home --uid 10001 despina \
    && install --directory --owner despina /cache /cache/despina /cache/despina/engines
ENV HF_HOME=/cache/huggingface DESPINA_CACHE=/cache/despina TRITON_CACHE_DIR=/cache/gpu-kernels

FROM base AS cpu
RUN --mount=target=/source pip install --no-cache-dir --no-deps /source
USER 10001

FROM base AS gpu
COPY deploy/requirements-gpu.txt /tmp/
# onnxruntime-gpu has the same files as onnxruntime, which Piper brings along.
RUN pip uninstall --yes onnxruntime \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt --requirement /tmp/requirements-gpu.txt
RUN --mount=target=/source pip install --no-cache-dir --no-deps /source
USER 10001
