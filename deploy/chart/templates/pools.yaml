{{- range $pool := include "slotserve.pools" . | fromJson }}
{{- $labels := include "slotserve.poolLabels" (list $ $pool) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ .name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ mul .startupSeconds 2 }}
  strategy:
    rollingUpdate: {maxSurge: {{ int .maxSurge }}, maxUnavailable: {{ int .maxUnavailable }}}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
        {{- with .role }}
        slotserve/role: {{ . }}  # not in the selector, so that an upgrade may change it
        {{- end }}
        {{- with .podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        {{- $scraping := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000" }}
        {{- mergeOverwrite $scraping (.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service's variables could pass for SLOTSERVE_ settings
      terminationGracePeriodSeconds: {{ add .shutdownDelaySeconds .drainSeconds 10 }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      affinity: {{ toJson .affinity }}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      {{- with .runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .schedulerName }}
      schedulerName: {{ quote . }}
      {{- end }}
      securityContext:
        {{- include "slotserve.podSecurity" . | nindent 8 }}
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: {{ toJson .supplementalGroups }}
      {{- if .verify }}
      initContainers:
        - name: verify
          args: {{ concat (list "verify" "--report=/tmp/verify.json") .verifyArgs | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "slotserve.workerContainer" (list $ $pool) | nindent 10 }}
      {{- end }}
      containers:
        - name: server
          args: [serve]
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "slotserve.workerContainer" (list $ $pool) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
      volumes:
        - {{ merge (dict "name" "models") (.modelVolume | default (dict "emptyDir" dict)) | toJson }}
        - {name: shared-memory, emptyDir: {medium: Memory}}  # collectives need more than the default 64 MiB
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
---
{{ include "slotserve.disruptionBudget" (list (printf "%s-%s" $.Release.Name .name) $labels .disruptionBudget) }}
{{- end }}
