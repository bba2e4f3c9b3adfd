FROM python:3.11-bookworm AS build
RUN python -m venv /opt/draftwire
WORKDIR /source
COPY . .
RUN /opt/draftwire/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim-bookworm
RUN useradd --create-home draftwire && install -d -o draftwire /models
COPY --from=build /opt/draftwire /opt/draftwire
ENV PATH=/opt/draftwire/bin:$PATH HF_HOME=/models
USER draftwire
ENTRYPOINT ["draftwire"]
