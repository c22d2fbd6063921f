# The runtime on vLLM's own image, which brings CUDA, torch, the engine and uv. Target: angel-vllm.

ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${VLLM_IMAGE} AS dependency-lists
USER root
COPY pyproject.toml images/extract_dependencies.py /source/
RUN python3 /source/extract_dependencies.py </source/pyproject.toml >/pyproject.toml


FROM ${VLLM_IMAGE} AS angel-vllm
USER root
COPY images/install-packages /usr/local/bin/
WORKDIR /opt/llmservice

# compileall fails if any file does, and large libraries ship a few that are for other Pythons.
RUN python3 -m compileall -qq -j 0 "$(python3 -c 'import sysconfig as s; print(s.get_path("purelib"))')" \
    || true

# No constraints.txt here: what the base has installed stays at the versions that vLLM chose.
ARG PIP_INDEX_URL
COPY --from=dependency-lists /pyproject.toml ./
RUN --mount=type=cache,target=/var/cache/uv \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --requirements pyproject.toml --extra runtime --extra nf4
COPY . .
RUN --mount=type=cache,target=/var/cache/uv \
    --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    install-packages --no-deps . \
    && python3 images/check_imports.py --exclude llm_runtime.engines.deepspeed
ENV ENGINE=vllm LISTEN_HOST=0.0.0.0 PYTHONUNBUFFERED=1
# The base has a user with this UID, and a home directory for it.
USER 2000:2000
EXPOSE 8501
ENTRYPOINT ["run"]
