# A worker's image. From the repository's root: docker build --file deployments/Dockerfile --tag latentmill .
# PyTorch's wheels bring their own CUDA libraries, so the host needs only the NVIDIA driver and container toolkit.
FROM python:3.11-slim

WORKDIR /opt/latentmill
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
COPY flows flows
COPY tasks tasks
RUN pip install --no-cache-dir --constraint constraints.txt '.[transformers,diffusers,gcs,azure]' \
    && useradd --create-home --uid 1000 worker

USER 1000
WORKDIR /home/worker
CMD ["prefect", "worker", "start", "--pool", "gpu", "--limit", "1"]
