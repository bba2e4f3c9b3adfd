# Draftwire on the CPU, with traces and metrics. The models are chosen in .env.
name: draftwire

x-draftwire: &draftwire
  build:
    context: .
    target: cpu
  restart: unless-stopped
  volumes:
    - models:/models

x-environment: &environment
  DRAFTWIRE_MODEL: ${DRAFTWIRE_MODEL:?name the target model in .env}
  DRAFTWIRE_DRAFT_TOKEN: ${DRAFTWIRE_DRAFT_TOKEN:-}
  HF_TOKEN: ${HF_TOKEN:-}
  # Jaeger takes no metrics, so the endpoint is for traces alone.
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4317
  no_grpc_proxy: jaeger # Docker may put a proxy in the environment

x-health: &health
  interval: 10s
  timeout: 5s
  start_period: 1h # for the first download; it ends at the first success

services:
  verifier:
    <<: *draftwire
    # Only compose's own network reaches the draft port.
    command: verifier --host 0.0.0.0 --port 50051 --draft-port 50052 --http-port 8000 --trust-network
    stop_grace_period: 40s # beyond --shutdown-grace
    environment:
      <<: *environment
      DRAFTWIRE_REVISION: ${DRAFTWIRE_REVISION:-}
      DRAFTWIRE_API_KEY: ${DRAFTWIRE_API_KEY:-}
    # The draft port sees every prompt, so it is not published.
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
    healthcheck:
      <<: *health
      test: [CMD, python, -m, draftwire_cli.probe, "8000"]

  drafter:
    <<: *draftwire
    # A small share of memory leaves room for --scale.
    command: drafter --verifier verifier:50052 --host 0.0.0.0 --http-port 8001 --memory-fraction 0.1
    environment:
      <<: *environment
      DRAFTWIRE_DRAFT_MODEL: ${DRAFTWIRE_DRAFT_MODEL:-}
      DRAFTWIRE_METHOD: ${DRAFTWIRE_METHOD:-}
      DRAFTWIRE_REVISION: ${DRAFTWIRE_DRAFT_REVISION:-}
      DRAFTWIRE_TARGET_REVISION: ${DRAFTWIRE_REVISION:-}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, draftwire_cli.probe, "8001"]

  jaeger:
    image: jaegertracing/jaeger:2.15.0
    restart: unless-stopped
    mem_limit: 2g # traces are kept in memory, and must not take the models'
    ports:
      - 127.0.0.1:16686:16686
      - 127.0.0.1:4317:4317

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    # Anyone who reaches it may view, and nobody may log in.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/draftwire.json
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  models:
  metrics:
