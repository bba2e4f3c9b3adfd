global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: verifier
    static_configs:
      - targets: [verifier:8000]

  # The name has one address for each replica.
  - job_name: drafter
    dns_sd_configs:
      - { names: [drafter], type: A, port: 8001, refresh_interval: 10s }
