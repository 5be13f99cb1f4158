apiVersion: 1
providers:
  - {name: fabriclab, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
