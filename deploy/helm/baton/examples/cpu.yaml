# A small model on CPU nodes, with no pod whose loss stops the service.
model: HuggingFaceTB/SmolLM2-360M-Instruct

router:
  replicas: 2

prefill:
  resources:
    requests: {cpu: 4, memory: 6Gi}
    limits: {memory: 6Gi}

decode:
  replicas: 2
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
