apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: http}
{{- range $part := include "baton.parts" . | fromJsonArray | rest }}
{{- $role := $part.role }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list $part $role) | nindent 2 }}
spec:
  clusterIP: None
  {{- /* A worker tells routers its state itself, far sooner than a probe and cached DNS would. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.leaders" (list $part $role) | nindent 4 }}
  ports:
    - {name: link, port: {{ include "baton.port" $role }}, targetPort: link, appProtocol: tcp}
{{- end }}
