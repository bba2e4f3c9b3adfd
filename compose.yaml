# The default pair on the CPU. The draft port sees every prompt, so it is not published.
x-service: &service
  build: .
  restart: unless-stopped
  volumes:
    - models:/models

services:
  verifier:
    <<: *service
    command: [verifier, --host, 0.0.0.0]
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000

  drafter:
    <<: *service
    command: [drafter, --verifier, "verifier:50052", --draft-model, HuggingFaceTB/SmolLM2-135M-Instruct]

volumes:
  models:
