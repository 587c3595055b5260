# From the repository's root:
#   docker build --file deploy/Dockerfile --target cpu --tag baton:0.1.0-cpu .
#   docker build --file deploy/Dockerfile --target cuda --tag baton:0.1.0-cuda .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

# The dependencies as plain lists, so that no other edit to pyproject.toml installs torch again.
FROM ${PYTHON_IMAGE} AS lists
WORKDIR /lists
COPY pyproject.toml constraints.txt ./
RUN python -c 'import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]; \
extras = project["optional-dependencies"]; \
[pathlib.Path(f"{target}.txt").write_text("\n".join(project["dependencies"] + extras["otlp-grpc"] + extras[extra])) \
for target, extra in [("cpu", "mooncake-non-cuda"), ("cuda", "mooncake-cuda13")]]' \
 && sed -n 's/^mooncake-transfer-engine-non-cuda==/\nmooncake-transfer-engine-cuda13==/p' constraints.txt >> cuda.txt \
 && rm pyproject.toml

# These two stages are copied and not mounted, since buildah 1.28 reuses a step whose mount has changed.
FROM ${PYTHON_IMAGE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM ${PYTHON_IMAGE} AS base
# Mooncake's libraries, the drivers of RDMA cards, ibv_devinfo to look at them, and curl for health checks.
# A capability that Kubernetes adds is lost on a user other than root, unless the first program's file claims it.
# The chart starts RDMA workers through this copy of setpriv, which claims IPC_LOCK and passes it on.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      curl ibverbs-providers ibverbs-utils libcap2-bin libcurl4 libibverbs1 libnuma1 \
 && rm -rf /var/lib/apt/lists/* \
 && cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock \
 && setcap cap_ipc_lock=ep /usr/local/bin/setpriv-ipc-lock
RUN groupadd --gid 10001 baton \
 && useradd --uid 10001 --gid 10001 --home-dir /cache --no-create-home --shell /usr/sbin/nologin baton \
 && install -d -o 10001 -g 10001 /cache /disk-cache /models /secrets
# Downloaded models and compiled kernels all go to /cache. Only it and /tmp need be writable.
ENV HOME=/cache XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
LABEL org.opencontainers.image.title="Baton" \
      org.opencontainers.image.description="A disaggregated LLM server with the OpenAI API"
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["serve", "--host=0.0.0.0"]

FROM base AS cuda
# Triton compiles its launchers with a C compiler when a worker starts.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# torch brings CUDA 13 with it, and Mooncake must find the same runtime.
COPY --from=lists /lists /lists
RUN pip install --constraint /lists/constraints.txt --requirement /lists/cuda.txt \
 && find /usr/local/lib -name libcudart.so.13 -printf '%h\n' > /etc/ld.so.conf.d/cuda.conf \
 && test -s /etc/ld.so.conf.d/cuda.conf \
 && ldconfig
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
# The library path is where GKE mounts the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# PyPI's torch is a CUDA build of several gigabytes.
COPY --from=lists /lists /lists
RUN pip install --constraint /lists/constraints.txt --no-deps --index-url "${TORCH_INDEX}" torch \
 && pip install --constraint /lists/constraints.txt --requirement /lists/cpu.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 10001:10001
