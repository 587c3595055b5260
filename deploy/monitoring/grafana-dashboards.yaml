apiVersion: 1
providers:
  - name: baton
    type: file
    options:
      path: /etc/grafana/dashboards
