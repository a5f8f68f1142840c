# Two targets: `fedkeel` (the operator and the aggregator) and `torch` (collaborators).
#
#   docker build --target fedkeel --tag fedkeel .
#   docker build --target torch --tag fedkeel-torch .
#
# With no index in reach, add: --build-context wheels=FOLDER --build-arg PIP_NO_INDEX=1
ARG BASE=python:3.11-slim-bookworm

FROM scratch AS wheels

FROM ${BASE} AS base
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN python3 -m venv /opt/venv
# Only the lists of dependencies are taken from here, so that editing the code rebuilds no large layer.
COPY pyproject.toml tools/requirements.py /opt/build/
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,from=wheels,target=/wheels \
    python /opt/build/requirements.py /opt/build/pyproject.toml >/opt/build/base.txt \
    && pip install --no-cache-dir --find-links /wheels --requirement /opt/build/base.txt

FROM base AS wheel
COPY pyproject.toml README.md /src/
COPY runtime /src/runtime
COPY operator /src/operator
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,from=wheels,target=/wheels \
    pip wheel --no-cache-dir --find-links /wheels --no-deps --wheel-dir /dist /src

FROM base AS torch
ARG PIP_NO_INDEX=0
# torch's own index for CPU builds makes this image several GB smaller.
ARG PIP_EXTRA_INDEX_URL
ARG TORCH_VERSION=2.13.0
RUN --mount=type=bind,from=wheels,target=/wheels \
    python /opt/build/requirements.py /opt/build/pyproject.toml torch examples buckets >/opt/build/torch.txt \
    && pip install --no-cache-dir --find-links /wheels --requirement /opt/build/torch.txt "torch==${TORCH_VERSION}"
COPY --from=wheel /dist /opt/build/dist
RUN pip install --no-cache-dir --no-index --no-deps /opt/build/dist/*.whl
USER 65532:65532
CMD ["fedkeel", "--help"]

FROM base AS fedkeel
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,from=wheels,target=/wheels \
    python /opt/build/requirements.py /opt/build/pyproject.toml operator buckets >/opt/build/operator.txt \
    && pip install --no-cache-dir --find-links /wheels --requirement /opt/build/operator.txt
COPY --from=wheel /dist /opt/build/dist
RUN pip install --no-cache-dir --no-index --no-deps /opt/build/dist/*.whl
USER 65532:65532
CMD ["fedkeel", "--help"]
