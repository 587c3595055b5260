apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    {{- /* Kept after a success too, or `helm test --logs` would find no pod. */}}
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.podBasics" (list . "router") | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "baton.image" (list . "router") | nindent 6 }}
      command:
        - python
        - -c
        - {{ .Files.Get "files/check_handoff.py" | replace "$" "$$" | quote }}
      args:
        - http://{{ include "baton.fullname" . }}:{{ int .Values.service.port }}
        {{- range include "baton.parts" . | fromJsonArray }}
        {{- if eq .role "prefill" }}
        {{- /* A flex worker with nothing else to do computes the prompt itself. */}}
        {{- $flex := or (.Values.flex).replicas ((.Values.flex).autoscaling).enabled }}
        {{- $disaggregated := and (not $flex) (or .Values.prefill.autoscaling.enabled (gt (int .Values.prefill.replicas) 0)) }}
        {{- if not .Values.models }}
        {{- if not $disaggregated }}
        - --no-prefill-workers
        {{- end }}
        {{- else if or $flex .Values.decode.autoscaling.enabled (gt (int .Values.decode.replicas) 0) }}
        {{- $flag := ternary "--model" "--model-without-prefill" $disaggregated }}
        - {{ printf "%s=%s" $flag (include "baton.servedName" .Values) | replace "$" "$$" | quote }}
        {{- end }}
        {{- end }}
        {{- end }}
      {{- with include "baton.secretRef" (list . "apiKeys") }}
      env:
        - name: BATON_API_KEY
          valueFrom:
            {{- . | nindent 12 }}
      {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
