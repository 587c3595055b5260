{{- /* Makes no object. It refuses what the schema cannot, or not with a cure. */}}
{{- $values := .Values }}
{{- if and $values.rdma.enabled (eq $values.transport "zmq") }}
  {{- fail "rdma.enabled moves pages by Mooncake, so it cannot go with transport=zmq" }}
{{- end }}
{{- $volume := $values.modelVolume }}
{{- $volumes := list $volume.existingClaim $volume.source $volume.claim.create | compact }}
{{- if gt (len $volumes) 1 }}
  {{- fail "choose one of modelVolume.existingClaim, modelVolume.source and modelVolume.claim.create" }}
{{- end }}
{{- if and $volume.readOnly (not (or $volume.existingClaim $volume.source)) }}
  {{- fail "modelVolume.readOnly needs a volume that already holds the model: set existingClaim or source" }}
{{- end }}
{{- range $name := list "apiKeys" "clusterSecret" "hubToken" }}
  {{- if and (get $values $name).existingSecret (include "baton.givenSecret" (list $ $name)) }}
    {{- fail (printf "%s has both a value and an existingSecret; choose one" $name) }}
  {{- end }}
{{- end }}
{{- if and (not $values.apiKeys.enabled) (or $values.apiKeys.values $values.apiKeys.existingSecret) }}
  {{- fail "API keys are given, but apiKeys.enabled is false, so the API would be open" }}
{{- end }}
{{- if and $values.alerts.enabled (not $values.podMonitor.enabled) }}
  {{- fail "alerts.enabled needs podMonitor.enabled: the rules select the job label that it sets" }}
{{- end }}

{{- /* Flags that probes, Services, grace periods or the other role depend on, each with the value to use. */}}
{{- $owned := dict "host" "listenAddress" "port" "service.port" "metrics-port" "podMonitor" "mooncake-ports" "networkPolicy" "workers" "replicas" "dtype" "dtype" "block-size" "blockSize" "transport" "transport" "drain-timeout" "drainSeconds" "router-drain-timeout" "drainSeconds" "api-key" "apiKeys" "cluster-secret" "clusterSecret" }}
{{- range $role := list "router" "prefill" "decode" }}
  {{- $own := get $values $role }}
  {{- range concat $own.args $values.workerArgs }}
    {{- $flag := splitList "=" . | first }}
    {{- if and (hasPrefix "--" $flag) (hasKey $owned (trimPrefix "--" $flag)) }}
      {{- fail (printf "the chart sets %s itself; see %s in its values" $flag (get $owned (trimPrefix "--" $flag))) }}
    {{- end }}
  {{- end }}
  {{- if and $own.autoscaling.enabled (gt (int $own.autoscaling.minReplicas) (int $own.autoscaling.maxReplicas)) }}
    {{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) }}
  {{- end }}
{{- end }}
