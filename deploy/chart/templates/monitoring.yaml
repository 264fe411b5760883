{{- $labels := merge (include "slotserve.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "slotserve.labels" (list . "worker") | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/instance, slotserve/pool]
  podMetricsEndpoints:
    - {port: http, interval: 15s}
{{- if (.Values.relay).image }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-relay
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "slotserve.labels" (list . "relay") | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - {port: http, interval: 15s}
{{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  slotserve.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
