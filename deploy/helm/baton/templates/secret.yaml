{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "baton.fullname" .)).data | default dict }}
{{- $data := dict }}
{{- range $name := list "apiKeys" "clusterSecret" "hubToken" }}
  {{- if and (include "baton.secretRef" (list $ $name)) (not (get $.Values $name).existingSecret) }}
    {{- $key := include "baton.secretKey" $name }}
    {{- $given := include "baton.givenSecret" (list $ $name) | b64enc }}
    {{- $_ := set $data $key (coalesce $given (get $kept $key) (randAlphaNum 48 | b64enc)) }}
  {{- end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
type: Opaque
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
