apiVersion: 1
providers:
  - {name: cxr, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
