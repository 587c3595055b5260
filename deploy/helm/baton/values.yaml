# A Hugging Face name, or a folder under /models, where modelVolume is mounted.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The branch, tag or commit of a Hugging Face model. Only a commit is the same on every pod, whenever it starts.
revision: ""
# The model's name in the API, if not the above. Several names have commas between them.
servedModelName: ""
# These are set once for both roles, since workers pair only when they agree. 0 leaves Baton's default.
dtype: auto
blockSize: 0
maxModelLen: 0
# How pages move: auto, zmq or mooncake. Pods share no memory, so shm and cuda-ipc cannot work, and auto is zmq
# unless they have an RDMA card.
transport: auto
# More flags for both worker roles, such as --kv-cache-tokens=65536.
workerArgs: []
# What placement aims for: the time to the first token, and the longest gap between two. 0 follows the measured steps.
targetTtftMs: 0
targetItlMs: 0

# Several models, in place of model, revision and servedModelName. Each entry has prefill and decode workers of its own.
# It takes those three keys, and dtype, blockSize, maxModelLen, workerArgs, shmSize, prefill, decode and flex, whose
# defaults are the top-level values. Maps are merged and lists are replaced. For example:
#   - model: ORG/LARGE    # With no name, its objects are called what they are without this list.
#   - name: small         # Its objects are RELEASE-small-prefill and RELEASE-small-decode.
#     model: ORG/SMALL
#     decode: {replicas: 2}
models: []
# The served name of the model for requests that name none. By default, the first by name that is ready.
defaultModel: ""

logLevel: info
logFormat: json
# "::" in a cluster with IPv6.
listenAddress: 0.0.0.0
nameOverride: ""
fullnameOverride: ""

# No image is published: build deploy/Dockerfile and push it to your registry.
image:
  repository: baton
  # By default, the chart's appVersion followed by -cpu, or by -cuda for a role with a limit on nvidia.com/gpu.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each secret comes from existingSecret, or else from here, or else is made at install and kept across upgrades.
# A tool that only renders the chart, such as Argo CD, would make a new one each time: use existingSecret there.
apiKeys:
  enabled: true
  values: []
  existingSecret: ""
  # Its value is one key, or several with commas between them.
  existingSecretKey: api-keys
  # An existing Secret with a TOML file of named keys, which work beside those above. A change to it needs no restart.
  fileSecret: ""
  fileSecretKey: keys.toml
clusterSecret:
  value: ""
  existingSecret: ""
  existingSecretKey: cluster-secret
# For gated and private models. None is made.
hubToken:
  value: ""
  existingSecret: ""
  existingSecretKey: hub-token

# Mounted at /models in every worker, and the Hugging Face cache (HF_HOME). By default each pod downloads into an
# emptyDir. Choose at most one of existingClaim, source and claim.create.
modelVolume:
  existingClaim: ""
  # Any source of a volume, such as {csi: {...}} or {image: {...}}.
  source: {}
  readOnly: false
  claim:
    # The claim outlives the release.
    create: false
    size: 50Gi
    storageClassName: ""
    accessModes: [ReadWriteMany]

# A cache of KV that outlives the pods, mounted at /disk-cache in every worker. Either volume turns it on.
diskCache:
  # Workers that share a ReadWriteMany claim share what is in it.
  existingClaim: ""
  # Any source of a volume, such as {hostPath: {...}} or {nfs: {...}}.
  source: {}
  # The most tokens that each model keeps there. 0 allows a tenth of the volume's file system, up to 100 GiB.
  tokens: 0

# The size of a worker pod's /dev/shm, for each rank in it. What is used of it counts against the memory limit.
shmSize: 1Gi

rdma:
  # Moves pages by Mooncake over RDMA, and never falls back.
  enabled: false
  # What a worker asks of the device plugin, such as {rdma/hca_shared_devices_a: 1}.
  resources: {}
  # The cards to use, such as [mlx5_0], in place of all.
  devices: []
  # Adds IPC_LOCK, which neither the restricted nor the baseline profile allows. Turn it off if the nodes' container
  # runtime has no limit on locked memory.
  ipcLock: true

router:
  replicas: 1
  # How long open requests may take after SIGTERM. The pod's grace period follows from it.
  drainSeconds: 120
  # How long a stopping pod goes on serving, while Services and load balancers take it out.
  preStopSeconds: 5
  startupSeconds: 120
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Percent of the CPU request.
    target: 70
    behavior: {}
  # Every role has the settings from here on.
  # Whatever differs from the top-level image.
  image: {}
  args: []
  # As in a container's spec. An entry replaces the chart's own of the same name.
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default a role's pods prefer different nodes.
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  # A surge needs room for one more pod. With no GPU to spare, use maxSurge 0 and maxUnavailable 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}

prefill:
  # With 0, decode workers compute prompts themselves.
  replicas: 1
  # The ranks of one worker, on all of its nodes together. Each is a process, and takes one GPU if the pod has any.
  tensorParallelSize: 1
  # The pods of one worker, which share its ranks evenly; resources are for each. Above 1, the role is a
  # LeaderWorkerSet, whose controller must be installed, and replicas and rollingUpdate count whole workers.
  nodes: 1
  # How long running work may take after SIGTERM, before it moves to another worker.
  drainSeconds: 10
  # How long downloading, loading and compiling may take.
  startupSeconds: 1800
  # A worker sizes its pool from the memory limit, and its threads from the CPU limit, or else the CPU request.
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # Prompt tokens that wait on one worker (baton_queued_tokens).
    target: 4096
    # A new worker takes minutes, so one that is up is given up slowly.
    behavior: &slowly-down
      scaleDown:
        stabilizationWindowSeconds: 600
        policies: [{type: Pods, value: 1, periodSeconds: 120}]
  image: {}
  args: []
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}

decode:
  replicas: 1
  tensorParallelSize: 1
  nodes: 1
  # Streams migrate at once if another worker has room. The others have this long.
  drainSeconds: 30
  startupSeconds: 1800
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # Percent of a worker's pages in use (baton_kv_cache_usage_perc).
    target: 70
    behavior: *slowly-down
  image: {}
  args: []
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}

# Workers that take either role, request by request. To run only these, see examples/flex.yaml.
flex:
  replicas: 0
  tensorParallelSize: 1
  nodes: 1
  # Streams migrate at once if another worker has room. The others have this long.
  drainSeconds: 30
  startupSeconds: 1800
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # Percent of requests that may miss the latency targets (baton_targets_missed_ratio).
    target: 5
    # That share soars under a slight overload, and is 0 however idle the workers are. So both ways go in small steps.
    behavior:
      <<: *slowly-down
      scaleUp:
        policies: [{type: Pods, value: 1, periodSeconds: 180}, {type: Percent, value: 25, periodSeconds: 180}]
  image: {}
  args: []
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}

# Together these meet the restricted pod security profile. On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Baton never calls Kubernetes, so no token is mounted. The account is for a cloud's workload identity.
serviceAccount:
  create: true
  name: ""
  annotations: {}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Long prompts and unstreamed replies need a proxy with a read timeout of minutes, and bodies of 32 MB.
  annotations: {}
  host: ""
  tlsSecretName: ""
  # Prefixes. "/" would also publish the page, /metrics, /cluster and /flush_cache.
  paths: [/v1, /tokenize, /detokenize]

# The same through the Gateway API, whose definitions must be installed. TLS is the Gateway's.
httpRoute:
  enabled: false
  # As in an HTTPRoute's spec, such as [{name: public, namespace: gateway}].
  parentRefs: []
  hostnames: []
  annotations: {}
  paths: [/v1, /tokenize, /detokenize]
  # For a whole reply. 0s sets no limit; some gateways would otherwise cut a stream after 15 s.
  timeout: 0s

# Only this release's pods ever reach a worker's link, its ranks and Mooncake's ports. Egress is not limited.
networkPolicy:
  enabled: true
  # Peers that may reach the routers, Prometheus among them. Empty means anyone.
  apiFrom: []
  # Peers that may reach the workers' metrics. Empty means nobody.
  metricsFrom:
    - namespaceSelector: {}

# The first two need the Prometheus Operator, and labels that its Prometheus selects.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
alerts:
  enabled: false
  labels: {}
  # Names of alerts to leave out.
  disabled: []
# A ConfigMap for Grafana's sidecar. One shows every release.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
