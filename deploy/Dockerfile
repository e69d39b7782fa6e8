# From the project's root: docker build -f deploy/Dockerfile -t dopafed .
FROM python:3.11-slim AS build
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/dopafed/bin:$PATH
# PyTorch's own index has the CPU build, which is several GB smaller than PyPI's.
RUN python -m venv /opt/dopafed && pip install torch --index-url https://download.pytorch.org/whl/cpu
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY common common
COPY server server
COPY client client
COPY cli cli
RUN pip install .

FROM python:3.11-slim
COPY --from=build /opt/dopafed /opt/dopafed
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --home-dir /state --no-create-home dopafed \
    && install -d -o dopafed -g dopafed -m 700 /state /homes/server /homes/north /homes/east /homes/south
ENV PATH=/opt/dopafed/bin:$PATH DOPAFED_HOME=/state HF_HOME=/state/huggingface
USER 10001
WORKDIR /state
ENTRYPOINT ["dopafed"]
CMD ["--help"]
