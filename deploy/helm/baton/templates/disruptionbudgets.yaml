{{- range $part := include "baton.parts" . | fromJsonArray }}
{{- $role := $part.role }}
{{- $budget := (get $part.Values $role).disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (list $part $role) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $budget.maxUnavailable }}
  {{- /* A pod that cannot load its model must not hold up a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.leaders" (list $part $role) | nindent 6 }}
{{- end }}
{{- end }}
