{{- with .Values.httpRoute }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs:
    {{- .parentRefs | default nil | required "httpRoute.enabled needs httpRoute.parentRefs, which names your Gateway" | toYaml | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- /* An upgrade with --reuse-values may lack these defaults, and no match would publish everything. */}}
        {{- range .paths | default (list "/v1" "/tokenize" "/detokenize") }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      timeouts:
        request: {{ .timeout | default "0s" | quote }}
      backendRefs:
        - name: {{ include "baton.fullname" $ | quote }}
          port: {{ int $.Values.service.port }}
{{- end }}
{{- end }}
