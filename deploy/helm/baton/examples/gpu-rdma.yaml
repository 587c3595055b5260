# One GPU and one RDMA card for each worker, behind a Gateway, with kube-prometheus-stack and prometheus-adapter.
# The namespace must allow IPC_LOCK, and the Secret `hub` must exist.
model: meta-llama/Llama-3.1-8B-Instruct
maxModelLen: 32768

image:
  repository: registry.example.com/baton

hubToken:
  existingSecret: hub

modelVolume:
  claim:
    create: true
    size: 100Gi

rdma:
  enabled: true
  resources:
    rdma/hca_shared_devices_a: 1

router:
  replicas: 2

prefill: &worker
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # RoCE needs the card's interface in the pod, which Multus adds.
  # podAnnotations:
  #   k8s.v1.cni.cncf.io/networks: rdma
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  autoscaling:
    enabled: true
    minReplicas: 2
    maxReplicas: 4
    target: 16384

decode:
  <<: *worker
  autoscaling:
    enabled: true
    minReplicas: 2
    maxReplicas: 8
    target: 70

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateway}]
  hostnames: [llm.example.com]

networkPolicy:
  apiFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateway}
    - &monitoring
      namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  metricsFrom: [*monitoring]

podMonitor:
  enabled: true
  labels: {release: kube-prometheus-stack}
alerts:
  enabled: true
  labels: {release: kube-prometheus-stack}
dashboard:
  enabled: true
