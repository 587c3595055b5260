{{- /* A router is ready only once a worker is, so it must be given as long as the slowest. */}}
{{- $slowestStart := 0 }}
{{- range include "baton.parts" . | fromJsonArray }}
  {{- $slowestStart = max $slowestStart (get .Values .role).startupSeconds }}
{{- end }}
{{- range $part := include "baton.parts" . | fromJsonArray }}
{{- $role := $part.role }}
{{- $own := get $part.Values $role }}
{{- $workload := include "baton.workload" (list $part $role) | fromYaml }}
---
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata:
  {{- set (include "baton.metadata" (list $part $role) | fromYaml) "name" $workload.name | toYaml | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- else if $live := lookup $workload.apiVersion $workload.kind $.Release.Namespace $workload.name }}
  {{- /* Helm would remove a count that it had set before, and Kubernetes would then take 1. */}}
  replicas: {{ $live.spec.replicas | int | default (int $own.autoscaling.minReplicas) }}
  {{- end }}
  {{- if include "baton.spansNodes" $own }}
  {{- /* The leader is not ready until the others have joined it. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- toYaml $own.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ int $own.nodes }}
    {{- /* A rank cannot join a worker that has started. */}}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "baton.podTemplate" (list $part $role true) | nindent 6 }}
    workerTemplate:
      {{- include "baton.podTemplate" (list $part $role false) | nindent 6 }}
  {{- else }}
  {{- if ne $role "router" }}
  {{- /* Time for cached DNS answers to expire, so that routers know the new worker before an old one goes. */}}
  minReadySeconds: 30
  {{- end }}
  progressDeadlineSeconds: {{ add (ternary $slowestStart $own.startupSeconds (eq $role "router")) 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml $own.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- include "baton.selector" (list $part $role) | nindent 6 }}
  template:
    {{- include "baton.podTemplate" (list $part $role true) | nindent 4 }}
  {{- end }}
{{- end }}
