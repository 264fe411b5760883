{{- if (.Values.networkPolicy).enabled }}
{{- $scrapers := .Values.networkPolicy.metricsFrom }}
{{- if and (not $scrapers) (or .Values.monitoring.podMonitor .Values.monitoring.prometheusAddress) }}
  {{- fail "the network policy would shut Prometheus out; list its pods in networkPolicy.metricsFrom" }}
{{- end }}
{{- $pods := dict }}
{{- range list "relay" "router" "worker" }}
  {{- $_ := set $pods . (dict "matchLabels" (include "slotserve.labels" (list $ .) | fromYaml)) }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-workers
  labels: {{ toJson $pods.worker.matchLabels }}
spec:
  podSelector: {{ toJson $pods.worker }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ toJson $pods.router }}}]  # on any port, since KV events have their own
    {{- if include "slotserve.split" . }}
    - {from: [{podSelector: {{ toJson $pods.worker }}}], ports: [{port: 8000}]}
    {{- end }}
    {{- with $scrapers }}
    - {from: {{ toJson . }}, ports: [{port: 8000}]}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-router
  labels: {{ toJson $pods.router.matchLabels }}
spec:
  podSelector: {{ toJson $pods.router }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- if eq (include "slotserve.front" .) "relay" }}
      from:
        - podSelector: {{ toJson $pods.relay }}
      {{- end }}
    {{- with $scrapers }}
    - {from: {{ toJson . }}, ports: [{port: 29000}]}
    {{- end }}
{{- end }}
