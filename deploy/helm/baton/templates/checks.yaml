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
{{- with $values.diskCache }}
  {{- if and .existingClaim .source }}
    {{- fail "choose one of diskCache.existingClaim and diskCache.source" }}
  {{- end }}
  {{- if and .tokens (not (or .existingClaim .source)) }}
    {{- fail "diskCache.tokens needs a volume: set diskCache.existingClaim or diskCache.source" }}
  {{- end }}
{{- end }}
{{- range $name := list "apiKeys" "clusterSecret" "hubToken" }}
  {{- if and (get $values $name).existingSecret (include "baton.givenSecret" (list $ $name)) }}
    {{- fail (printf "%s has both a value and an existingSecret; choose one" $name) }}
  {{- end }}
{{- end }}
{{- if and (not $values.apiKeys.enabled) (or $values.apiKeys.values $values.apiKeys.existingSecret) }}
  {{- fail "API keys are given, but apiKeys.enabled is false, so the API would be open" }}
{{- end }}
{{- if and (not $values.apiKeys.enabled) $values.apiKeys.fileSecret }}
  {{- fail "apiKeys.fileSecret needs apiKeys.enabled, whose key `helm test` uses" }}
{{- end }}
{{- if and $values.models (or $values.servedModelName $values.revision) }}
  {{- fail "servedModelName and revision are for one model; move them into its entry of models" }}
{{- end }}
{{- $names := list }}
{{- $served := list }}
{{- range $values.models | default (list $values) }}
  {{- $name := .name | default "" }}
  {{- if has $name $names }}
    {{- fail "each entry of models needs a name of its own; only one may have none" }}
  {{- end }}
  {{- if gt (len (list (include "baton.fullname" $) $name "prefill" | compact | join "-")) 63 }}
    {{- fail (printf "the name %s makes a Service's name too long; shorten it, or set fullnameOverride" $name) }}
  {{- end }}
  {{- $names = append $names $name }}
  {{- range splitList "," (.servedModelName | default .model) }}
    {{- $served = append $served (trim .) }}
  {{- end }}
{{- end }}
{{- if and $values.models $values.defaultModel (not (has $values.defaultModel $served)) }}
  {{- fail (printf "defaultModel must be one of %s" (join ", " $served)) }}
{{- end }}
{{- if and $values.alerts.enabled (not $values.podMonitor.enabled) }}
  {{- fail "alerts.enabled needs podMonitor.enabled: the rules select the job label that it sets" }}
{{- end }}

{{- /* Flags that probes, Services, grace periods or the other role depend on, each with the value to use. */}}
{{- $owned := dict "host" "listenAddress" "port" "service.port" "metrics-port" "podMonitor" "mooncake-ports" "networkPolicy" "workers" "replicas" "dtype" "dtype" "block-size" "blockSize" "transport" "transport" "drain-timeout" "drainSeconds" "router-drain-timeout" "drainSeconds" "api-key" "apiKeys" "cluster-secret" "clusterSecret" }}
{{- $owned = merge $owned (dict "tensor-parallel-size" "tensorParallelSize" "prefill-tp" "tensorParallelSize" "decode-tp" "tensorParallelSize" "nnodes" "nodes" "node-rank" "nodes" "master-addr" "nodes" "rank-port" "networkPolicy") }}
{{- $owned = merge $owned (dict "tp" "tensorParallelSize" "tp-size" "tensorParallelSize" "page-size" "blockSize" "shutdown-timeout" "drainSeconds" "hf-token" "hubToken" "ssl-certfile" "httpRoute" "ssl-keyfile" "httpRoute") }}
{{- if $values.models }}
  {{- $_ := set $owned "served-model-name" "servedModelName" }}
{{- end }}
{{- range $part := include "baton.parts" . | fromJsonArray }}
  {{- $own := get $part.Values $part.role }}
  {{- $role := include "baton.component" (list $part $part.role) }}
  {{- range concat $own.args $part.Values.workerArgs }}
    {{- $flag := splitList "=" . | first }}
    {{- $name := trimAll "-" $flag | replace "_" "-" }}
    {{- if and (hasPrefix "-" $flag) (hasKey $owned $name) }}
      {{- fail (printf "the chart decides %s itself; see %s in its values" $flag (get $owned $name)) }}
    {{- end }}
  {{- end }}
  {{- if and $own.autoscaling.enabled (gt (int $own.autoscaling.minReplicas) (int $own.autoscaling.maxReplicas)) }}
    {{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) }}
  {{- end }}
  {{- $width := int ($own.tensorParallelSize | default 1) }}
  {{- $nodes := int ($own.nodes | default 1) }}
  {{- if mod $width $nodes }}
    {{- fail (printf "%s.nodes (%d) must divide %s.tensorParallelSize (%d), which counts the ranks on all of a worker's nodes" $role $nodes $role $width) }}
  {{- end }}
  {{- range $kind := list "limits" "requests" }}
    {{- $gpus := 0 }}
    {{- range $name, $count := get ($own.resources | default dict) $kind | default dict }}
      {{- /* Network cards have names under nvidia.com too. */}}
      {{- if regexMatch "^nvidia\\.com/(gpu|gpu\\.shared|mig-.+)$" $name }}
        {{- $gpus = add $gpus $count }}
        {{- if and (int $count) (gt $width 1) (ne $name "nvidia.com/gpu") }}
          {{- fail (printf "%s.tensorParallelSize needs whole GPUs, since NCCL cannot join slices such as %s; ask for nvidia.com/gpu" $role $name) }}
        {{- end }}
      {{- end }}
    {{- end }}
    {{- if and $gpus (gt $width 1) (ne (int $gpus) (int (div $width $nodes))) }}
      {{- fail (printf "%s.resources.%s gives each pod %d GPU(s), but it needs %d: tensorParallelSize (%d) divided by nodes (%d)" $role $kind $gpus (div $width $nodes) $width $nodes) }}
    {{- end }}
  {{- end }}
{{- end }}
