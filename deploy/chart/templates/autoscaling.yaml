{{- range $pool := include "slotserve.pools" . | fromJson }}
{{- if .autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-{{ .name }}
  labels:
    {{- include "slotserve.poolLabels" (list $ $pool) | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ $.Release.Name }}-{{ .name }}
  minReplicaCount: {{ int .autoscaling.minReplicas }}
  maxReplicaCount: {{ int .autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An empty queue does not mean idle workers, so they leave one at a time.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ $.Values.monitoring.prometheusAddress | quote }}
        query: sum(vllm:num_requests_waiting{namespace="{{ $.Release.Namespace }}",app_kubernetes_io_instance="{{ $.Release.Name }}",slotserve_pool="{{ .name }}"})
        threshold: "{{ int .autoscaling.waitingPerReplica }}"
        ignoreNullValues: "false"  # workers that nobody scrapes are an error, and not an empty queue
{{- end }}
{{- end }}
