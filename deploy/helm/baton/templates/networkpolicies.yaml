{{- define "baton.peer" -}}
- podSelector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- range $role := list "router" "prefill" "decode" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ include "baton.port" $role }}
    {{- if eq $role "router" }}
      {{- with $.Values.networkPolicy.apiFrom }}
      from:
        {{- toYaml . | nindent 8 }}
        {{- include "baton.peer" (list $ "test") | nindent 8 }}
      {{- end }}
    {{- else }}
      from:
        {{- include "baton.peer" (list $ "router") | nindent 8 }}
        {{- if eq $role "prefill" }}
        {{- include "baton.peer" (list $ "decode") | nindent 8 }}
        {{- end }}
    {{- /* Whoever reaches Mooncake can read and write the pool. */}}
    - ports:
        - port: {{ include "baton.port" "mooncakeFirst" }}
          endPort: {{ include "baton.port" "mooncakeLast" }}
      from:
        {{- include "baton.peer" (list $ (ternary "decode" "prefill" (eq $role "prefill"))) | nindent 8 }}
    {{- with $.Values.networkPolicy.metricsFrom }}
    - ports:
        - port: {{ include "baton.port" "metrics" }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
