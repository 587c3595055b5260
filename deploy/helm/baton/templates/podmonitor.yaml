{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "baton.metadata" (list . "" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "baton.releaseLabels" . | nindent 6 }}
  podMetricsEndpoints:
    {{- range list "http" "metrics" }}
    - port: {{ . }}
      path: /metrics
      interval: {{ $.Values.podMonitor.interval | quote }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "baton.job" $ | quote }}
    {{- end }}
{{- end }}
