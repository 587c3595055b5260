{{/* Something if each of a role's workers is several pods, else nothing. Takes the role's values. */}}
{{- define "baton.spansNodes" -}}
{{ if gt (int .nodes) 1 }}true{{ end }}
{{- end }}

{{/* Takes the role's values, which lack both settings after `helm upgrade --reuse-values` from an older chart. */}}
{{- define "baton.ranksInPod" -}}
{{ div (.tensorParallelSize | default 1) (.nodes | default 1) }}
{{- end }}

{{/* The apiVersion, kind and name of what runs a role. Takes (list $ role). */}}
{{- define "baton.workload" -}}
{{- $name := include "baton.fullname" (first .) }}
{{- with (first .).Values.name }}
{{- $name = printf "%s-%s" $name . }}
{{- end }}
{{- if include "baton.spansNodes" (get (first .).Values (last .)) }}
{{- /* Pods get a label of 63 characters at most: this name, the group's number and a hash of 10. */}}
{{- if gt (len $name) 33 }}
{{- $name = printf "%s-%s" (trunc 26 $name | trimSuffix "-") (sha256sum $name | trunc 6) }}
{{- end -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- /* It needs a Service of its own name for all its pods, and the role's Service has only leaders. */}}
name: {{ $name }}-{{ last . }}-group
{{- else -}}
apiVersion: apps/v1
kind: Deployment
name: {{ $name }}-{{ last . }}
{{- end }}
{{- end }}

{{/* Selects one pod of each of a role's workers: the one that routers talk to. Takes (list $ role). */}}
{{- define "baton.leaders" -}}
{{ include "baton.selector" . }}
{{- if include "baton.spansNodes" (get (first .).Values (last .)) }}
leaderworkerset.sigs.k8s.io/worker-index: "0"
{{- end }}
{{- end }}

{{/* NCCL keeps buffers in /dev/shm for each rank. Takes (list $ role). */}}
{{- define "baton.shmSize" -}}
{{- $size := (first .).Values.shmSize }}
{{- $number := regexFind "^[0-9.]+" $size }}
{{- mulf $number (include "baton.ranksInPod" (get (first .).Values (last .))) | toJson }}{{ trimPrefix $number $size }}
{{- end }}
