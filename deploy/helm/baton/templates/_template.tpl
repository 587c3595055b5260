{{/* A role's pod template. Takes (list $ role leads); only a worker's nodes after the first do not lead. */}}
{{- define "baton.podTemplate" -}}
{{- $root := first . }}
{{- $role := index . 1 }}
{{- $leads := last . }}
{{- $own := get $root.Values $role }}
{{- $worker := ne $role "router" }}
{{- $rdma := and $worker $root.Values.rdma.enabled }}
{{- $keyFile := and (not $worker) $root.Values.apiKeys.fileSecret }}
{{- $probed := ternary "metrics" "http" $worker }}
{{- $selector := include "baton.selector" (list $root $role) -}}
metadata:
  labels:
    {{- merge (fromYaml $selector) $own.podLabels | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/secrets" (include "baton.secretsChecksum" (list $root $role))) $own.podAnnotations | toYaml | nindent 4 }}
spec:
  {{- include "baton.podBasics" (list $root $role) | nindent 2 }}
  {{- /* A worker's other nodes stay for up to 5 s after the drain. */}}
  terminationGracePeriodSeconds: {{ add ($own.preStopSeconds | default 0) $own.drainSeconds 10 }}
  {{- with $own.affinity }}
  affinity:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  topologySpreadConstraints:
    {{- with $own.topologySpreadConstraints }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- $selector | nindent 10 }}
    {{- end }}
  containers:
    - name: {{ $role }}
      {{- include "baton.image" (list $root $role) | nindent 6 }}
      {{- $security := deepCopy ($root.Values.securityContext | default dict) }}
      {{- if and $rdma $root.Values.rdma.ipcLock }}
      {{- $added := append (dig "capabilities" "add" list $security) "IPC_LOCK" | uniq }}
      {{- $security = mergeOverwrite $security (dict "capabilities" (dict "add" $added)) }}
      {{- /* The Dockerfile says why. Starting a program that claims a capability clears the library path. */}}
      command:
        - setpriv-ipc-lock
        - --inh-caps=+ipc_lock
        - --ambient-caps=+ipc_lock
        - env
        - LD_LIBRARY_PATH=$(LD_LIBRARY_PATH)
        - baton
      {{- else }}
      command: [baton]
      {{- end }}
      args:
        {{- concat (list $role) (ternary $root.Values.workerArgs list $worker) $own.args | toYaml | nindent 8 }}
        {{- if include "baton.spansNodes" $own }}
        {{- /* LeaderWorkerSet adds these variables. An argument sees them wherever they come in the list. */}}
        - --nnodes={{ int $own.nodes }}
        - --node-rank=$(LWS_WORKER_INDEX)
        - --master-addr=$(LWS_LEADER_ADDRESS)
        {{- end }}
      env:
        {{- include "baton.env" (list $root $role) | nindent 8 }}
      {{- with $own.envFrom }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- /* The other nodes listen on neither port. With none named, the PodMonitor passes them over. */}}
      {{- if $leads }}
      ports:
        - name: {{ ternary "link" "http" $worker }}
          containerPort: {{ include "baton.port" $role }}
        {{- if $worker }}
        - name: metrics
          containerPort: {{ include "baton.port" "metrics" }}
        {{- end }}
      {{- /* A router is not healthy until a decode worker is, and restarting it would not help. */}}
      startupProbe:
        httpGet: {port: {{ $probed }}, path: {{ ternary "/health" "/live" $worker }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div (add1 $own.startupSeconds) 2 }}
      readinessProbe:
        httpGet: {port: {{ $probed }}, path: /health}
        periodSeconds: 5
        timeoutSeconds: 3
        failureThreshold: 3
      livenessProbe:
        httpGet: {port: {{ $probed }}, path: /live}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      {{- end }}
      {{- with $own.preStopSeconds }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ int . | quote }}]
      {{- end }}
      {{- /* Baton's last line says why it could not start, so `kubectl describe` shows it. */}}
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{- $resources := deepCopy ($own.resources | default dict) }}
        {{- if and $rdma $root.Values.rdma.resources }}
        {{- $resources = merge $resources (dict "limits" (deepCopy $root.Values.rdma.resources)) }}
        {{- end }}
        {{- toYaml $resources | nindent 8 }}
      securityContext:
        {{- toYaml $security | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $worker }}
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        - {name: models, mountPath: /models, readOnly: {{ $root.Values.modelVolume.readOnly }}}
        {{- if include "baton.diskCacheVolume" $root }}
        - {name: disk-cache, mountPath: /disk-cache}
        {{- end }}
        {{- end }}
        {{- if $keyFile }}
        {{- /* A subPath would never see the Secret change. */}}
        - {name: api-keys, mountPath: /api-keys, readOnly: true}
        {{- end }}
        {{- with $own.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- if $worker }}
    - {name: cache, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ include "baton.shmSize" (list $root $role) | quote }}}}
    - name: models
      {{- include "baton.modelVolume" $root | nindent 6 }}
    {{- with include "baton.diskCacheVolume" $root }}
    - name: disk-cache
      {{- . | nindent 6 }}
    {{- end }}
    {{- end }}
    {{- with $keyFile }}
    - {name: api-keys, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- with $own.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
