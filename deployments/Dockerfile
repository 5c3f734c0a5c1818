# A worker's image. From the repository's root: docker build --file deployments/Dockerfile --tag latentmill .
# PyTorch's wheels bring their own CUDA libraries, so the host needs only the NVIDIA driver and container toolkit.
# PyPI's PyTorch is built for CUDA 13, which needs driver 580 or newer. For an older driver, name the index of a build
# for CUDA 12 with --build-arg TORCH_INDEX=URL.
FROM python:3.11-slim
ARG TORCH_INDEX

WORKDIR /opt/latentmill
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
COPY flows flows
COPY tasks tasks
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} \
    '.[transformers,diffusers,gcs,azure]' \
    && useradd --create-home --uid 1000 worker

USER 1000
WORKDIR /home/worker
CMD ["prefect", "worker", "start", "--pool", "gpu", "--limit", "1"]
