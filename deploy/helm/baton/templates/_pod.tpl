{{/* cuda if a role asks for a GPU or a slice of one, else nothing. Takes the role's values. */}}
{{- define "baton.device" -}}
{{- range $name, $count := (.resources).limits }}
  {{- if and (hasPrefix "nvidia.com/" $name) (int $count) }}cuda{{ break }}{{ end }}
{{- end }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "baton.image" -}}
{{- $root := first . }}
{{- $own := (get $root.Values (last .)).image }}
{{- $shared := $root.Values.image }}
{{- /* The shared digest would win over a role's own tag. */}}
{{- if or $own.repository $own.tag }}
{{- $shared = omit $shared "digest" }}
{{- end }}
{{- $image := merge (deepCopy $own) $shared }}
{{- $target := include "baton.device" (get $root.Values (last .)) | default "cpu" }}
{{- $tag := $image.tag | default (printf "%s-%s" $root.Chart.AppVersion $target) -}}
image: {{ list (printf "%s:%s" $image.repository $tag) $image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* What every pod's spec has. Takes (list $ role), for where that role is placed. */}}
{{- define "baton.podBasics" -}}
{{- $root := first . -}}
serviceAccountName: {{ include "baton.serviceAccountName" $root | quote }}
automountServiceAccountToken: false
{{- /* A Service named baton would set BATON_PORT to a URL. */}}
enableServiceLinks: false
securityContext:
  {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick (get $root.Values (last .)) "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" "schedulerName" }}
{{- with $value }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* A role's variables, as a list. Takes (list $ role). */}}
{{- define "baton.env" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $own := get $values $role }}
{{- $plain := dict "BATON_HOST" $values.listenAddress "BATON_PORT" (include "baton.port" $role) "BATON_LOG_LEVEL" $values.logLevel "BATON_LOG_FORMAT" $values.logFormat }}
{{- $from := dict "BATON_CLUSTER_SECRET" (include "baton.secretRef" (list $root "clusterSecret") | fromYaml) }}
{{- if eq $role "router" }}
  {{- $workers := list }}
  {{- range include "baton.parts" $root | fromJsonArray | rest }}
    {{- $service := (include "baton.metadata" (list . .role) | fromYaml).name }}
    {{- $workers = append $workers (printf "%s:%s" $service (include "baton.port" .role)) }}
  {{- end }}
  {{- $_ := set $plain "BATON_WORKERS" (join "," $workers) }}
  {{- /* A router names a lone model itself, so the name also holds for workers that have yet to be replaced. */}}
  {{- $models := $values.models | default (list $values) }}
  {{- if eq (len $models) 1 }}
    {{- $_ = set $plain "BATON_SERVED_MODEL_NAME" (first $models).servedModelName }}
  {{- end }}
  {{- $_ = set $plain "BATON_DEFAULT_MODEL" $values.defaultModel }}
  {{- $_ = set $plain "BATON_TARGET_TTFT" (int $values.targetTtftMs) }}
  {{- $_ = set $plain "BATON_TARGET_ITL" (int $values.targetItlMs) }}
  {{- if $values.apiKeys.fileSecret }}
    {{- $_ = set $plain "BATON_API_KEY_FILE" (printf "/api-keys/%s" ($values.apiKeys.fileSecretKey | default "keys.toml")) }}
  {{- end }}
  {{- $_ = set $plain "BATON_ROUTER_DRAIN_TIMEOUT" (int $own.drainSeconds | toString) }}
  {{- $_ = set $from "BATON_API_KEY" (include "baton.secretRef" (list $root "apiKeys") | fromYaml) }}
{{- else }}
  {{- $_ := set $plain "BATON_MODEL" $values.model }}
  {{- $_ = set $plain "BATON_REVISION" $values.revision }}
  {{- if $values.models }}
    {{- $_ = set $plain "BATON_SERVED_MODEL_NAME" $values.servedModelName }}
  {{- end }}
  {{- /* Left to itself, a worker that cannot use its GPU would quietly run on the CPU. */}}
  {{- $_ = set $plain "BATON_DEVICE" (include "baton.device" $own) }}
  {{- $_ = set $plain "BATON_DTYPE" $values.dtype }}
  {{- $_ = set $plain "BATON_BLOCK_SIZE" (int $values.blockSize) }}
  {{- $_ = set $plain "BATON_MAX_MODEL_LEN" (int $values.maxModelLen) }}
  {{- $_ = set $plain "BATON_TRANSPORT" (ternary "mooncake" $values.transport $values.rdma.enabled) }}
  {{- $_ = set $plain "BATON_MOONCAKE_PORTS" (printf "%s-%s" (include "baton.port" "mooncakeFirst") (include "baton.port" "mooncakeLast")) }}
  {{- $_ = set $plain "BATON_METRICS_PORT" (include "baton.port" "metrics") }}
  {{- $_ = set $plain "BATON_DRAIN_TIMEOUT" (int $own.drainSeconds | toString) }}
  {{- if include "baton.diskCacheVolume" $root }}
    {{- /* The bound is for a whole folder, so each entry of models has its own. */}}
    {{- $_ = set $plain "BATON_DISK_CACHE_DIR" (list "/disk-cache" $values.name | compact | join "/") }}
    {{- $_ = set $plain "BATON_DISK_CACHE_TOKENS" (int64 $values.diskCache.tokens) }}
  {{- end }}
  {{- $_ = set $plain "HF_HOME" "/models" }}
  {{- $_ = set $from "HF_TOKEN" (include "baton.secretRef" (list $root "hubToken") | fromYaml) }}
  {{- $_ = set $from "BATON_WORKER_ID" (dict "fieldRef" (dict "fieldPath" "metadata.name")) }}
  {{- if gt (int $own.tensorParallelSize) 1 }}
    {{- $_ = set $plain "BATON_TENSOR_PARALLEL_SIZE" (int $own.tensorParallelSize) }}
    {{- $_ = set $plain "BATON_RANK_PORT" (include "baton.port" "firstRank") }}
  {{- end }}
  {{- /* With no limit, a worker would start a thread for each core of the node. */}}
  {{- if and (($own.resources).requests).cpu (not (($own.resources).limits).cpu) }}
    {{- $_ = set $from "BATON_THREADS" (dict "resourceFieldRef" (dict "resource" "requests.cpu" "divisor" "1")) }}
  {{- end }}
  {{- if $values.rdma.enabled }}
    {{- $_ = set $plain "BATON_MOONCAKE_PROTOCOL" "rdma" }}
    {{- $_ = set $plain "BATON_MOONCAKE_DEVICES" (join "," $values.rdma.devices) }}
    {{- $_ = set $plain "LD_LIBRARY_PATH" "/usr/local/nvidia/lib64" }}
  {{- end }}
{{- end }}
{{- range $own.env }}
  {{- $_ := unset $plain .name }}
  {{- $_ = unset $from .name }}
{{- end }}
{{- $env := list }}
{{- range $name, $value := $plain }}
  {{- with $value }}
    {{- /* Kubernetes would expand $(NAME). */}}
    {{- $env = append $env (dict "name" $name "value" (toString . | replace "$" "$$")) }}
  {{- end }}
{{- end }}
{{- range $name, $source := $from }}
  {{- with $source }}
    {{- $env = append $env (dict "name" $name "valueFrom" .) }}
  {{- end }}
{{- end }}
{{- concat $env $own.env | toYaml }}
{{- end }}

{{- define "baton.modelVolume" -}}
{{- $volume := .Values.modelVolume }}
{{- if $volume.source }}
{{- toYaml $volume.source }}
{{- else if or $volume.existingClaim $volume.claim.create -}}
persistentVolumeClaim:
  claimName: {{ $volume.existingClaim | default (printf "%s-models" (include "baton.fullname" .)) | quote }}
  readOnly: {{ $volume.readOnly }}
{{- else -}}
emptyDir: {}
{{- end }}
{{- end }}

{{/* The disk tier's volume, or nothing if that is off. */}}
{{- define "baton.diskCacheVolume" -}}
{{- $cache := .Values.diskCache | default dict }}
{{- if $cache.source }}
{{- toYaml $cache.source }}
{{- else if $cache.existingClaim -}}
persistentVolumeClaim:
  claimName: {{ quote $cache.existingClaim }}
{{- end }}
{{- end }}
