{{- range $role := list "router" "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- $worker := ne $role "router" }}
{{- $rdma := and $worker $.Values.rdma.enabled }}
{{- $probed := ternary "metrics" "http" $worker }}
{{- $selector := include "baton.selector" (list $ $role) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  {{- if $worker }}
  {{- /* Time for cached DNS answers to expire, so that routers know the new worker before an old one goes. */}}
  minReadySeconds: 30
  {{- end }}
  progressDeadlineSeconds: {{ add $own.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml $own.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $selector) $own.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/secrets" (include "baton.secretsChecksum" (list $ $role))) $own.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "baton.podBasics" (list $ $role) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add ($own.preStopSeconds | default 0) $own.drainSeconds 10 }}
      {{- with $own.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with $own.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
        {{- end }}
      containers:
        - name: {{ $role }}
          {{- include "baton.image" (list $ $role) | nindent 10 }}
          {{- $security := deepCopy ($.Values.securityContext | default dict) }}
          {{- if and $rdma $.Values.rdma.ipcLock }}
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
            {{- concat (list $role) (ternary $.Values.workerArgs list $worker) $own.args | toYaml | nindent 12 }}
          env:
            {{- include "baton.env" (list $ $role) | nindent 12 }}
          {{- with $own.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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
            {{- if and $rdma $.Values.rdma.resources }}
            {{- $resources = merge $resources (dict "limits" (deepCopy $.Values.rdma.resources)) }}
            {{- end }}
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            {{- toYaml $security | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $worker }}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models, readOnly: {{ $.Values.modelVolume.readOnly }}}
            {{- end }}
            {{- with $own.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $worker }}
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $.Values.shmSize | quote }}}}
        - name: models
          {{- include "baton.modelVolume" $ | nindent 10 }}
        {{- end }}
        {{- with $own.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
