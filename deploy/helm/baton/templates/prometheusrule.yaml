{{- if .Values.alerts.enabled }}
{{- $job := printf "job=%q" (include "baton.job" .) }}
{{- $group := (.Files.Get "files/alerts.yaml" | replace "job=\"baton\"" $job | fromYaml).groups | first }}
{{- $rules := list }}
{{- $unknown := .Values.alerts.disabled }}
{{- range $group.rules }}
  {{- $unknown = without $unknown .alert }}
  {{- if not (has .alert $.Values.alerts.disabled) }}
    {{- $_ := set .labels "namespace" $.Release.Namespace }}
    {{- $rules = append $rules . }}
  {{- end }}
{{- end }}
{{- with $unknown }}
  {{- fail (printf "alerts.disabled names %s, which is not an alert in files/alerts.yaml" (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.metadata" (list . "" .Values.alerts.labels) | nindent 2 }}
spec:
  groups:
    {{- set $group "rules" $rules | list | toYaml | nindent 4 }}
{{- end }}
