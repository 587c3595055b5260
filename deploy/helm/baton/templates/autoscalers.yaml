{{- range $part := include "baton.parts" . | fromJsonArray }}
{{- $role := $part.role }}
{{- $scaling := (get $part.Values $role).autoscaling }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" (list $part $role) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "baton.workload" (list $part $role) | nindent 4 }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    {{- if eq $role "router" }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $scaling.target }}}
    {{- else if eq $role "prefill" }}
    - type: Pods
      pods:
        metric: {name: baton_queued_tokens}
        target: {type: AverageValue, averageValue: {{ int $scaling.target | quote }}}
    {{- else }}
    - type: Pods
      pods:
        metric: {name: {{ ternary "baton_targets_missed_ratio" "baton_kv_cache_usage_perc" (eq $role "flex") }}}
        target: {type: AverageValue, averageValue: {{ mul $scaling.target 10 }}m}
    {{- end }}
  {{- with $scaling.behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
