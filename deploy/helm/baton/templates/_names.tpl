{{- define "baton.name" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* Short enough for "-prefill" to follow. A Service's name has no dot and starts with a letter. */}}
{{- define "baton.fullname" -}}
{{- $name := include "baton.name" . }}
{{- $release := .Release.Name | replace "." "-" }}
{{- $full := ternary $release (printf "%s-%s" $release $name) (contains $name $release) }}
{{- $full = ternary $full (printf "%s-%s" $name $release) (regexMatch "^[a-z]" $full) }}
{{- .Values.fullnameOverride | default $full | trunc 55 | trimSuffix "-" }}
{{- end }}

{{- define "baton.serviceAccountName" -}}
{{ .Values.serviceAccount.name | default (ternary (include "baton.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{/* Prometheus's job label for all of a release's pods. */}}
{{- define "baton.job" -}}
{{ .Release.Namespace }}/{{ include "baton.fullname" . }}
{{- end }}

{{- define "baton.releaseLabels" -}}
app.kubernetes.io/name: {{ include "baton.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "baton.selector" -}}
{{ include "baton.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ include "baton.component" . }}
{{- end }}

{{/* An object's name, namespace and labels. Takes (list $ suffix), and perhaps more labels after them. */}}
{{- define "baton.metadata" -}}
{{- $root := first . }}
{{- $own := include "baton.releaseLabels" $root | fromYaml }}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- $_ = set $own "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- $_ = set $own "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- $component := include "baton.component" . }}
{{- with $component }}
{{- $_ = set $own "app.kubernetes.io/component" . }}
{{- end -}}
name: {{ list (include "baton.fullname" $root) $component | compact | join "-" | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge $own (ternary (last .) dict (gt (len .) 2)) | toYaml | nindent 2 }}
{{- end }}

{{- define "baton.port" -}}
{{ get (dict "router" 8000 "prefill" 8100 "decode" 8200 "flex" 8200 "firstRank" 8300 "metrics" 9100 "mooncakeFirst" 15000 "mooncakeLast" 15999) . }}
{{- end }}
