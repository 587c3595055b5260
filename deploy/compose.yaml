# docker compose up                         a router on http://127.0.0.1:8000, one prefill and one decode worker
# docker compose up --scale decode=3
# docker compose --profile monitoring up    also Grafana on port 3000 and Prometheus on 9090
# ../docs/deploy.md has the settings.
name: baton

x-locked-down: &locked-down
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # rotates, unlike the default

x-baton: &baton
  <<: *locked-down
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: cpu
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]

x-role: &role
  <<: *baton
  init: true
  restart: unless-stopped
  networks: [cluster]
  # Any BATON_* flag may go in this file.
  env_file:
    - path: .env
      required: false
  depends_on:
    secret:
      condition: service_completed_successfully

x-role-environment: &role-environment
  BATON_HOST: 0.0.0.0
  BATON_CLUSTER_SECRET_FILE: /secrets/cluster-secret

x-health: &health
  interval: 5s
  timeout: 3s
  retries: 3
  start_period: 30m  # a first start downloads the model

x-worker: &worker
  <<: *role
  environment:
    <<: *role-environment
    BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    BATON_REVISION:
    BATON_CHAT_TEMPLATE: ""  # the router's applies, and its file may be mounted only there
    BATON_METRICS_PORT: "9100"
    BATON_DISK_CACHE_DIR:  # /disk-cache turns the disk tier on
    BATON_DISK_CACHE_TOKENS:
    HF_TOKEN:
  volumes:
    - secrets:/secrets:ro
    - cache:/cache
    - ${BATON_MODELS_DIR:-models}:/models:ro
    - ${BATON_DISK_CACHE_MOUNT:-disk-cache}:/disk-cache
  healthcheck:
    <<: *health
    test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:9100/health"]
  stop_grace_period: 20s  # --drain-timeout is 10 s

services:
  # Makes the cluster secret on the first start, and exits.
  secret:
    <<: *baton
    image: baton-secret:cpu
    entrypoint: [sh, -ec]
    command:
      - |
        umask 077
        test -s /secrets/cluster-secret || head -c 32 /dev/urandom | base64 > /secrets/cluster-secret
    network_mode: none
    volumes:
      - secrets:/secrets

  router:
    <<: *role
    image: baton-router:cpu
    command: [router]
    environment:
      <<: *role-environment
      # Each name stands for all of its service's containers, and is looked up again every 2 s.
      BATON_WORKERS: prefill:8100,decode:8200
      BATON_API_KEY:
    ports:
      - ${BATON_PUBLISH_HOST:-127.0.0.1}:${BATON_PUBLISH_PORT:-8000}:8000
    volumes:
      - secrets:/secrets:ro
    # Containers stop in the reverse order, so the workers outlive the router's open requests.
    depends_on:
      secret:
        condition: service_completed_successfully
      prefill:
        condition: service_started
        required: false
      decode:
        condition: service_started
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8000/health"]
    stop_grace_period: 130s  # --router-drain-timeout is 120 s

  prefill:
    <<: *worker
    image: baton-prefill:cpu
    command: [prefill]

  decode:
    <<: *worker
    image: baton-decode:cpu
    command: [decode]

  prometheus:
    <<: *locked-down
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    networks: [cluster, monitoring]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/baton/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *locked-down
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    networks: [monitoring]
    ports:
      - 127.0.0.1:3000:3000
    # Anyone who reaches it may look, and nobody can log in.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_DISABLE_LOGIN: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/baton.yaml:ro
      - ./helm/baton/files/dashboard.json:/etc/grafana/dashboards/baton.json:ro

networks:
  cluster:
    driver: bridge
  monitoring:
    driver: bridge

volumes:
  secrets:
  cache:
  models:
  disk-cache:
  prometheus:
