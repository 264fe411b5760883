{{- if (.Values.relay).image }}
{{- $labels := include "slotserve.labels" (list . "relay") }}
{{- $name := printf "%s-relay" .Release.Name }}
{{- $relay := .Values.relay }}
{{- if not (and $relay.replicas (hasKey $relay "drainSeconds") (hasKey $relay "shutdownDelaySeconds")) }}
  {{- fail "the relay's defaults are missing; upgrade with --reset-then-reuse-values in place of --reuse-values" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  replicas: {{ int $relay.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service's variables could pass for SLOTSERVE_ settings
      terminationGracePeriodSeconds: {{ add $relay.shutdownDelaySeconds $relay.drainSeconds 10 }}
      nodeSelector: {{ toJson $relay.nodeSelector }}
      tolerations: {{ toJson $relay.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      topologySpreadConstraints:
        {{- include "slotserve.spread" $labels | nindent 8 }}
      securityContext:
        {{- include "slotserve.podSecurity" . | nindent 8 }}
      containers:
        - name: relay
          image: {{ $relay.image | quote }}
          args: [relay]
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $relay.resources }}
          securityContext:
            {{- include "slotserve.containerSecurity" . | nindent 12 }}
          env:
            - {name: SLOTSERVE_UPSTREAM, value: "http://{{ .Release.Name }}-router:8000"}
            - {name: SLOTSERVE_PORT, value: "8000"}
            - {name: SLOTSERVE_SHUTDOWN_DELAY, value: "{{ int $relay.shutdownDelaySeconds }}"}
            - {name: SLOTSERVE_DRAIN_TIMEOUT, value: "{{ int $relay.drainSeconds }}"}
            {{- if .Values.apiKey.secretName }}
            - {{ include "slotserve.secretVariable" (list "SLOTSERVE_API_KEY" .Values.apiKey) }}
            {{- end }}
            {{- range $variable, $value := $relay.env }}
            - {name: {{ $variable | quote }}, value: {{ include "slotserve.text" $value | quote }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
---
{{ include "slotserve.disruptionBudget" (list $name $labels 1) }}
{{- end }}
