# Two targets: `cpu`, the default, and `gpu`. The base needs only Python 3.11+ with venv.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS source
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir --quiet uv==0.14.0
ENV UV_PROJECT_ENVIRONMENT=/opt/gaussnode UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY service service

FROM source AS build-cpu
RUN /opt/uv/bin/uv sync --locked --no-dev --no-editable

FROM source AS build-gpu
# The extra brings the CUDA libraries, so the host supplies only the driver. Use cuda12 for one older than 580.
ARG CUDA_EXTRA=cuda13
RUN /opt/uv/bin/uv sync --locked --no-dev --no-editable --extra "${CUDA_EXTRA}"

FROM ${BASE_IMAGE} AS runtime
# Only /tmp is written to, and only for kernel caches and for the metrics of several workers.
ENV PATH=/opt/gaussnode/bin:/usr/local/bin:/usr/bin:/bin \
    GAUSSNODE_HOST=0.0.0.0 \
    GAUSSNODE_PORT=8000 \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba \
    CUPY_CACHE_DIR=/tmp/cupy
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GAUSSNODE_PORT'])); c.request('GET', '/health/live'); assert c.getresponse().status == 200"]
ENTRYPOINT ["gaussnode"]
CMD ["serve"]

FROM runtime AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-gpu /opt/gaussnode /opt/gaussnode

FROM runtime AS cpu
COPY --from=build-cpu /opt/gaussnode /opt/gaussnode
