# The images built on Python's Debian image: operator, angel-vllm-cpu, angel-deepspeed-cpu and angel-deepspeed.
# Dependencies have a layer of their own, so a change to the code rebuilds a small one.

ARG BASE_IMAGE=python:3.14-slim-trixie

# Empty, unless the build is given a directory of wheels: --build-context wheels=DIR
FROM scratch AS wheels
WORKDIR /empty


FROM ${BASE_IMAGE} AS dependency-lists
COPY pyproject.toml images/extract_dependencies.py /source/
RUN python3.14 /source/extract_dependencies.py </source/pyproject.toml >/pyproject.toml


FROM ${BASE_IMAGE} AS python
RUN python3.14 -m venv /opt/venv && useradd --uid 2000 --create-home llm
ENV PATH=/opt/venv/bin:${PATH} PYTHONUNBUFFERED=1
COPY images/install-packages /usr/local/bin/
WORKDIR /opt/llmservice


FROM python AS operator
ARG PIP_INDEX_URL
COPY --from=dependency-lists /pyproject.toml ./
COPY constraints.txt ./
# botocore describes every AWS service, in 25 MB. Only S3 and its credential providers are used.
RUN --mount=type=cache,target=/var/cache/uv \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --requirements pyproject.toml --constraints constraints.txt \
    && find /opt/venv/lib/python3*/site-packages/botocore/data -mindepth 1 -maxdepth 1 -type d \
        ! -name s3 ! -name sts ! -name 'sso*' ! -name signin -exec rm -rf {} +
COPY . .
RUN --mount=type=cache,target=/var/cache/uv \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --no-deps . \
    && python3 images/check_imports.py --exclude llm_runtime
USER 2000:2000
ENTRYPOINT ["llmservice", "operator"]


FROM python AS compiler
# torch.compile builds C++ for a CPU, and Triton's launchers for a GPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*
ENV LISTEN_HOST=0.0.0.0
EXPOSE 8501
ENTRYPOINT ["run"]


# Both engines, so that the two CPU images differ by one variable and share their layers.
FROM compiler AS cpu-engines
ARG PIP_INDEX_URL
ARG TORCH_SOURCE="--torch-backend cpu"
COPY --from=dependency-lists /pyproject.toml ./
COPY constraints.txt overrides-cpu.txt images/stub_cuda_libraries.py \
    images/alias_vllm_distribution.py ./
# Debugging symbols and torch's own test programs would be a sixth of the layer.
RUN --mount=type=cache,target=/var/cache/uv --mount=type=bind,from=wheels,target=/wheels \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --requirements pyproject.toml --extra cpu --constraints constraints.txt \
        --overrides overrides-cpu.txt ${TORCH_SOURCE} \
    && python3 stub_cuda_libraries.py \
    && python3 alias_vllm_distribution.py \
    && cd /opt/venv/lib/python3*/site-packages \
    && strip --strip-debug vllm/*.so \
    && rm -rf torch/test torch/bin/test_*
COPY . .
RUN --mount=type=cache,target=/var/cache/uv \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --no-deps . \
    && python3 images/check_imports.py --exclude llm_runtime.engines.vllm.gpu
USER 2000:2000

FROM cpu-engines AS angel-vllm-cpu
ENV ENGINE=vllm

FROM cpu-engines AS angel-deepspeed-cpu
ENV ENGINE=deepspeed


# torch's wheels bring the CUDA libraries. CUDA 12.6 is the last build with code for a V100.
FROM compiler AS angel-deepspeed
ARG PIP_INDEX_URL
ARG CUDA_TORCH_SOURCE="--torch-backend cu126"
COPY --from=dependency-lists /pyproject.toml ./
COPY constraints.txt ./
RUN --mount=type=cache,target=/var/cache/uv \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --requirements pyproject.toml --extra deepspeed \
        --constraints constraints.txt ${CUDA_TORCH_SOURCE}
COPY . .
RUN --mount=type=cache,target=/var/cache/uv \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --no-deps . \
    && python3 images/check_imports.py --exclude llm_runtime.engines.vllm
# Some clusters mount the driver at /usr/local/nvidia, where NVIDIA's own images look for it.
ENV ENGINE=deepspeed NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=12.0" \
    PATH=${PATH}:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 2000:2000
