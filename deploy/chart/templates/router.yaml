{{- $labels := include "slotserve.labels" (list . "router") }}
{{- $name := printf "%s-router" .Release.Name }}
{{- $split := include "slotserve.split" . }}
{{- $workers := include "slotserve.labels" (list . "worker") | fromYaml }}
{{- $selectors := dict "selector" $workers }}
{{- if $split }}
  {{- $selectors = dict }}
  {{- range list "prefill" "decode" }}
    {{- $_ := set $selectors (printf "%s-selector" .) (merge (dict "slotserve/role" .) $workers) }}
  {{- end }}
{{- end }}
{{- $router := .Values.router -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  replicas: {{ int $router.replicas }}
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
        prometheus.io/port: "29000"
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $router.drainSeconds 5 }}
      nodeSelector: {{ toJson $router.nodeSelector }}
      tolerations: {{ toJson $router.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      topologySpreadConstraints:
        {{- include "slotserve.spread" $labels | nindent 8 }}
      securityContext:
        {{- include "slotserve.podSecurity" . | nindent 8 }}
      containers:
        - name: router
          image: {{ $router.image | quote }}
          args:
            {{- if $split }}
            - --vllm-pd-disaggregation
            {{- end }}
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port=8000
            {{- range $flag, $selector := $selectors }}
            - --{{ $flag }}
            {{- range $label, $value := $selector }}
            - {{ $label }}={{ $value }}
            {{- end }}
            {{- end }}
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            {{- range $flag, $value := $router.flags }}
            {{- if not (kindIs "bool" $value) }}
            - {{ printf "--%s=%s" $flag (include "slotserve.text" $value) | quote }}
            {{- else if $value }}
            - --{{ $flag }}
            {{- end }}
            {{- end }}
          resources: {{ toJson $router.resources }}
          securityContext:
            {{- include "slotserve.containerSecurity" . | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 29000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # until the Service has stopped sending it connections
              exec: {command: [sleep, "5"]}
---
{{ include "slotserve.disruptionBudget" (list $name $labels 1) }}
{{- if (.Values.relay).image }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
