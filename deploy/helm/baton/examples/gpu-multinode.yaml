# On nodes of four 80 GB GPUs: a prefill worker takes one node, and a decode worker spans two.
# LeaderWorkerSet must be installed, the namespace must allow IPC_LOCK, and the Secret `hub` must exist.
model: meta-llama/Llama-3.1-70B-Instruct
maxModelLen: 32768

image:
  repository: registry.example.com/baton

hubToken:
  existingSecret: hub

# A group that restarts gets new pods, which would each download the model again.
modelVolume:
  claim:
    create: true
    size: 300Gi

# NCCL finds the same cards.
rdma:
  enabled: true
  resources:
    rdma/hca_shared_devices_a: 1

router:
  replicas: 2

prefill: &worker
  replicas: 2
  tensorParallelSize: 4
  startupSeconds: 3600
  # For each pod.
  resources:
    requests: {cpu: 16, memory: 128Gi}
    limits: {memory: 128Gi, nvidia.com/gpu: 4}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # A surge would need a whole worker's GPUs to spare.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}

decode:
  <<: *worker
  tensorParallelSize: 8
  nodes: 2
