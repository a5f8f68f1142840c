# Two targets: `fedkeel` (the operator and the aggregator) and `torch` (collaborators).
#
#   docker build --target fedkeel --tag fedkeel .
#   docker build --target torch --tag fedkeel-torch .
#
# With no index in reach, add: --build-context wheels=FOLDER --build-arg PIP_NO_INDEX=1
ARG BASE=python:3.11-slim-bookworm

FROM scratch AS wheels

# Only the lists leave this stage, so that no edit but one to a dependency rebuilds a large layer.
FROM ${BASE} AS lists
COPY pyproject.toml images.lock tools/requirements.py /src/
RUN mkdir /lists && cd /src && cp images.lock /lists \
    && python3 requirements.py pyproject.toml >/lists/base.txt \
    && python3 requirements.py pyproject.toml operator buckets >/lists/operator.txt \
    && python3 requirements.py pyproject.toml torch privacy examples buckets tables trees >/lists/torch.txt

FROM ${BASE} AS base
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
COPY --from=lists /lists /opt/build
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,from=wheels,target=/wheels \
    python3 -m venv /opt/venv \
    && pip install --no-cache-dir --find-links /wheels -c /opt/build/images.lock -r /opt/build/base.txt

FROM base AS wheel
COPY pyproject.toml README.md /src/
COPY runtime /src/runtime
COPY operator /src/operator
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,from=wheels,target=/wheels \
    pip wheel --no-cache-dir --find-links /wheels --no-deps --wheel-dir /dist /src

FROM base AS torch
# GKE mounts the GPU's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ARG PIP_NO_INDEX=0
# torch's own index for CPU builds makes this image several GB smaller.
ARG PIP_EXTRA_INDEX_URL
ARG TORCH_VERSION=2.13.0
RUN --mount=type=bind,from=wheels,target=/wheels \
    pip install --no-cache-dir --find-links /wheels -c /opt/build/images.lock -r /opt/build/torch.txt \
    "torch==${TORCH_VERSION}"
COPY --from=wheel /dist /opt/build/dist
RUN pip install --no-cache-dir --no-index --no-deps /opt/build/dist/*.whl
USER 65532:65532
CMD ["fedkeel", "--help"]

FROM base AS fedkeel
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,from=wheels,target=/wheels \
    pip install --no-cache-dir --find-links /wheels -c /opt/build/images.lock -r /opt/build/operator.txt
COPY --from=wheel /dist /opt/build/dist
RUN pip install --no-cache-dir --no-index --no-deps /opt/build/dist/*.whl
USER 65532:65532
CMD ["fedkeel", "--help"]
