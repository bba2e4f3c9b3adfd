apiVersion: 1
providers:
  - name: Draftwire
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
