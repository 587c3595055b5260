# For both compose and the chart, which puts its release's job in every selector. Keep each written as it is here.
groups:
  - name: baton
    rules:
      - alert: BatonNoRouter
        expr: absent(baton_workers{job="baton"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.job }} can be scraped.
          description: Either none runs, or Prometheus cannot reach them. Check the routers' logs and the network policy.

      - alert: BatonNoDecodeWorker
        expr: max by (job) (baton_workers{job="baton", role=~"decode|flex", state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no ready decode worker, so every request fails."
          description: Run `baton status`, and read the decode workers' logs. A first start may still be loading the model.

      - alert: BatonModelGone
        expr: |
          max by (job, model) (max_over_time(baton_model_workers{job="baton", role=~"decode|flex"}[1h]))
            unless max by (job, model) (baton_model_workers{job="baton", role=~"decode|flex"})
            and on (job) max by (job) (baton_model_workers{job="baton", role=~"decode|flex"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no ready decode worker, though {{ $labels.job }} serves other models."
          description: Read that model's decode workers' logs. If it was removed on purpose, this ends after an hour.

      - alert: BatonRequestsFailing
        expr: |
          sum by (job) (rate(baton_requests_total{job="baton", outcome="failed"}[5m]))
            / sum by (job) (rate(baton_requests_total{job="baton"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail."
          description: The router's log gives each one's id and cause.

      - alert: BatonChecksumFailures
        expr: increase(baton_checksum_failures_total{job="baton"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Pages reached {{ $labels.worker }} damaged.
          description: They were not used. If it recurs, suspect the memory or the network card at either end.

      - alert: BatonReleasesFailing
        expr: increase(baton_failed_releases_total{job="baton"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} could not give back something that a request held."
          description: This is a bug in Baton. The worker hands its work back and exits. Keep its log.

      - alert: BatonWorkersUnusable
        expr: max by (job, role, state) (baton_workers{job="baton", state=~"silent|stuck|unpaired|incompatible"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} {{ $labels.role }} workers of {{ $labels.job }} are {{ $labels.state }}."
          description: "`baton status` gives each one's reason."

      - alert: BatonPrefillWorkersGone
        expr: |
          max by (job) (baton_workers{job="baton", role="prefill", state="ready"}) == 0
            and max by (job) (max_over_time(baton_workers{job="baton", role="prefill", state="ready"}[1d])) > 0
            unless max by (job) (baton_workers{job="baton", role="flex", state="ready"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has lost its prefill workers."
          description: Decode workers compute prompts themselves, so long prompts pause streams. Read the prefill workers' logs.

      - alert: BatonHandoffsFailing
        expr: |
          sum by (job) (rate(baton_handoffs_total{job="baton", role=~"decode|flex", outcome="failed"}[5m]))
            / sum by (job) (rate(baton_handoffs_total{job="baton", role=~"decode|flex"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the hand-offs in {{ $labels.job }} fail."
          description: Their requests are retried, at a cost in time to first token. The decode workers' logs give the cause.

      - alert: BatonPagesQuarantined
        expr: baton_pages{job="baton", state="quarantined"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has had pages in quarantine for 10 minutes."
          description: A transfer from a prefill worker has neither landed nor failed. Restart that worker if it is frozen.

      - alert: BatonStreamsFailingOver
        expr: sum by (job) (rate(baton_failovers_total{job="baton"}[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.job }} have been moving between decode workers for 30 minutes.
          description: Unless an upgrade is running, workers keep dying. Look for restarts and for kills for lack of memory.

      - alert: BatonPoolsFull
        expr: avg by (job) (baton_kv_cache_usage_perc{job="baton", role=~"decode|flex"}) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The decode workers of {{ $labels.job }} use {{ $value | humanizePercentage }} of their pages.
          description: Requests wait for pages or are preempted. Add decode workers, or enlarge their pools.

      - alert: BatonSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, le) (rate(baton_time_to_first_token_seconds_bucket{job="baton"}[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 to {{ $labels.job }} waits over {{ $value | humanizeDuration }} for its first token.
          description: The dashboard splits that time by stage. For queue or prefill add prefill workers; for page_wait, decode workers.
