# Only workers that take either role, and one autoscaler for them. docs/deploy.md has the adapter's rule that it needs.
targetTtftMs: 2000
targetItlMs: 200
prefill: {replicas: 0}
decode: {replicas: 0}
flex:
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8}
podMonitor: {enabled: true}
