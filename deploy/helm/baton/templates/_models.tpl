{{/*
A JSON list with a stand-in for $ for each workload: the router, then each model's roles. Each has its
`role`, and `Values` in which its model's entry has replaced the top-level ones. So a template that is given one in
place of $ need not know of the list.
*/}}
{{- define "baton.parts" -}}
{{- $root := dict "Release" (pick .Release "Name" "Namespace" "Service") }}
{{- $_ := set $root "Chart" (dict "Name" .Chart.Name "Version" .Chart.Version "AppVersion" .Chart.AppVersion) }}
{{- $parts := list (merge (dict "role" "router" "Values" .Values) $root) }}
{{- range $entry := .Values.models | default (list dict) }}
  {{- $values := mergeOverwrite (deepCopy $.Values) (deepCopy $entry) }}
  {{- $roles := list "prefill" "decode" }}
  {{- /* After `helm upgrade --reuse-values` from an older chart, there are no values for flex. */}}
  {{- if or ($values.flex).replicas (($values.flex).autoscaling).enabled }}
    {{- $roles = append $roles "flex" }}
  {{- end }}
  {{- range $role := $roles }}
    {{- $parts = append $parts (merge (dict "role" $role "Values" $values) $root) }}
  {{- end }}
{{- end }}
{{- toJson $parts }}
{{- end }}

{{/*
A role's component label, which also ends its objects' names. A Deployment's selector cannot change, so it is this
label, and not a further one, that tells the models' pods apart. Takes (list $ role).
*/}}
{{- define "baton.component" -}}
{{- $role := index . 1 }}
{{- if and (first .).Values.name (has $role (list "prefill" "decode" "flex")) }}{{ (first .).Values.name }}-{{ end }}{{ $role }}
{{- end }}

{{/* The name by which clients ask for a model. Takes its values. */}}
{{- define "baton.servedName" -}}
{{ splitList "," (.servedModelName | default "") | first | trim | default .model }}
{{- end }}
