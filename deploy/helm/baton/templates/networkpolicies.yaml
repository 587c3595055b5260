{{/* The pods of a role, of every model: entries that serve the same weights may pair. Takes (list $ role). */}}
{{- define "baton.peer" -}}
{{- $role := last . }}
{{- $peers := list }}
{{- range include "baton.parts" (first .) | fromJsonArray }}
  {{- if eq .role $role }}
    {{- $labels := include "baton.selector" (list . $role) | fromYaml }}
    {{- $peers = append $peers (dict "podSelector" (dict "matchLabels" $labels)) }}
  {{- end }}
{{- end }}
{{- toYaml $peers }}
{{- end }}

{{/* Any worker may read pages from any other. Takes $. */}}
{{- define "baton.workers" -}}
{{ include "baton.peer" (list . "prefill") }}
{{ include "baton.peer" (list . "decode") }}
{{- with include "baton.peer" (list . "flex") | fromYamlArray }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "baton.ownPods" -}}
- podSelector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- range $part := include "baton.parts" . | fromJsonArray }}
{{- $role := $part.role }}
{{- $own := get $part.Values $role }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $part $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" (list $part $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ include "baton.port" $role }}
    {{- if eq $role "router" }}
      {{- with $.Values.networkPolicy.apiFrom }}
      from:
        {{- toYaml . | nindent 8 }}
        {{- include "baton.ownPods" (list $ "test") | nindent 8 }}
      {{- end }}
    {{- else }}
      from:
        {{- include "baton.peer" (list $ "router") | nindent 8 }}
        {{- include "baton.workers" $ | nindent 8 }}
    {{- /* Whoever reaches Mooncake can read and write the pool. */}}
    - ports:
        - port: {{ include "baton.port" "mooncakeFirst" }}
          endPort: {{ include "baton.port" "mooncakeLast" }}
      from:
        {{- include "baton.workers" $ | nindent 8 }}
    {{- /* Under zmq, each rank fetches from the sender's ranks that have its heads. */}}
    {{- if gt (int $own.tensorParallelSize) 1 }}
    - ports:
        - port: {{ include "baton.port" "firstRank" }}
          endPort: {{ add (include "baton.port" "firstRank") (include "baton.ranksInPod" $own) -1 }}
      from:
        {{- include "baton.workers" $ | nindent 8 }}
    {{- end }}
    {{- /* gloo and NCCL take any free port. */}}
    {{- if include "baton.spansNodes" $own }}
    - from:
        {{- include "baton.ownPods" (list $part $role) | nindent 8 }}
    {{- end }}
    {{- with $.Values.networkPolicy.metricsFrom }}
    - ports:
        - port: {{ include "baton.port" "metrics" }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
