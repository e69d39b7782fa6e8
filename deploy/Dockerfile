# From the project's root: docker build -f deploy/Dockerfile -t dopafed .
# Any Debian-like image with Python 3.11 or later, and its venv module, can be the base.
ARG BASE=python:3.11-slim

FROM $BASE AS build
# A mirror of PyTorch's index of CPU builds.
ARG TORCH_INDEX
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY deploy/install deploy/
COPY deploy/lock deploy/lock
# The dependencies have a layer of their own, so that a change to the source does not download them again.
RUN deploy/install /opt/dopafed --only-dependencies
COPY pyproject.toml README.md LICENSE ./
COPY common common
COPY server server
COPY client client
COPY cli cli
RUN deploy/install /opt/dopafed

FROM $BASE
COPY --from=build /opt/dopafed /opt/dopafed
COPY deploy/hold-node /usr/local/bin/
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --home-dir /state --no-create-home dopafed \
    && chmod 755 /usr/local/bin/hold-node \
    && install -d -o dopafed -g dopafed -m 700 /state /marks /homes/server /homes/north /homes/east /homes/south
ENV PATH=/opt/dopafed/bin:$PATH DOPAFED_HOME=/state DOPAFED_MARKS=/marks HF_HOME=/state/huggingface
USER 10001
WORKDIR /state
ENTRYPOINT ["dopafed"]
CMD ["--help"]
