{{/* Each secret's key in the chart's own Secret. Takes the name of its values. */}}
{{- define "baton.secretKey" -}}
{{ get (dict "apiKeys" "api-keys" "clusterSecret" "cluster-secret" "hubToken" "hub-token") . }}
{{- end }}

{{/* What the values give for a secret. Takes (list $ name). */}}
{{- define "baton.givenSecret" -}}
{{- $secret := get (first .).Values (last .) }}
{{- $secret.value | default (join "," $secret.values) }}
{{- end }}

{{/* A variable's valueFrom, or nothing if there is no such secret. Takes (list $ name). */}}
{{- define "baton.secretRef" -}}
{{- $root := first . }}
{{- $secret := get $root.Values (last .) }}
{{- $inUse := dict "apiKeys" $secret.enabled "clusterSecret" true "hubToken" (or $secret.value $secret.existingSecret) }}
{{- if get $inUse (last .) -}}
secretKeyRef:
  name: {{ $secret.existingSecret | default (include "baton.fullname" $root) | quote }}
  key: {{ ternary (include "baton.secretKey" (last .)) $secret.existingSecretKey (empty $secret.existingSecret) | quote }}
{{- end }}
{{- end }}

{{/* Changes with the given secrets that a role reads, so that its pods restart. Takes (list $ role). */}}
{{- define "baton.secretsChecksum" -}}
{{- $root := first . }}
{{- $other := ternary "apiKeys" "hubToken" (eq (last .) "router") }}
{{- list (include "baton.job" $root) (include "baton.givenSecret" (list $root "clusterSecret")) (include "baton.givenSecret" (list $root $other)) | toJson | sha256sum }}
{{- end }}
