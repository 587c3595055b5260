# Two models behind the same routers. Whatever an entry leaves out comes from the top-level values.
defaultModel: small
models:
  # With no name, this entry keeps the objects of a release that had only `model`.
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    servedModelName: small
    prefill: {replicas: 0}
  - name: large
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    servedModelName: large,chat
    maxModelLen: 4096
    decode:
      autoscaling: {enabled: true, minReplicas: 2}
      resources:
        requests: {cpu: 2}
