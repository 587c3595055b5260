global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  # Docker's name server lists every container of a service, so scaling needs no edit here.
  - job_name: baton
    dns_sd_configs:
      - names: [router]
        type: A
        port: 8000
        refresh_interval: 5s
      - names: [prefill, decode]
        type: A
        port: 9100
        refresh_interval: 5s
