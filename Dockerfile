FROM python:3.11.14-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY kernels kernels
COPY draftwire draftwire
COPY draftwire_cli draftwire_cli
COPY drafter_svc drafter_svc
COPY verifier_svc verifier_svc
RUN python -m venv /opt/draftwire \
    && /opt/draftwire/bin/pip wheel --no-cache-dir --no-deps --wheel-dir dist .

FROM wheel AS for-gpu
RUN /opt/draftwire/bin/pip install --no-cache-dir --constraint constraints.txt dist/*.whl

FROM wheel AS for-cpu
# A requirement, which uv takes from PyTorch's own index of CPU builds, or a wheel's URL or path.
ARG TORCH=torch
RUN /opt/draftwire/bin/pip install --no-cache-dir --target /opt/uv uv==0.14.0 \
    && /opt/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/draftwire \
        --torch-backend cpu --no-deps --constraint constraints.txt "$TORCH" \
    && /opt/draftwire/bin/pip install --no-cache-dir --constraint constraints.txt dist/*.whl

FROM python:3.11.14-slim-bookworm AS runtime
RUN useradd --create-home --uid 1000 draftwire && install -d -o draftwire /models
ENV PATH=/opt/draftwire/bin:$PATH HF_HOME=/models
ENTRYPOINT ["draftwire"]

# Triton compiles its launcher with a C compiler when it first runs.
FROM runtime AS gpu
# Where some Kubernetes hosts mount the driver, as NVIDIA's own images also expect.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN apt-get update \
    && apt-get install --yes --no-install-recommends 'gcc=4:12.*' 'libc6-dev=2.36-*' \
    && rm -rf /var/lib/apt/lists/*
COPY --from=for-gpu /opt/draftwire /opt/draftwire
USER 1000

FROM runtime AS cpu
COPY --from=for-cpu /opt/draftwire /opt/draftwire
USER 1000
