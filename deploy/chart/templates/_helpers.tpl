{{/* Takes the root and a component. These labels select, so they never change between versions. */}}
{{- define "slotserve.labels" -}}
app.kubernetes.io/name: slotserve
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* Takes the root and a pool. */}}
{{- define "slotserve.poolLabels" -}}
{{ include "slotserve.labels" (list (index . 0) "worker") }}
slotserve/pool: {{ (index . 1).name | quote }}
{{- end }}

{{/* Helm reads every number as a float, and would print a large one as 1e+06. */}}
{{- define "slotserve.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "slotserve.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "slotserve.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* The pools with their defaults filled in, checked for what the schema cannot express. */}}
{{- define "slotserve.pools" -}}
{{- $pools := dict }}
{{- range .Values.pools }}
  {{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy .) }}
  {{- if hasKey $pools .name }}
    {{- fail (printf "two pools are called %s; rename one" .name) }}
  {{- end }}
  {{- if and (has .backend (list "trtllm" "ascend")) (not $pool.resourceName) }}
    {{- fail (printf "pool %s needs a device; set its resourceName" .name) }}
  {{- end }}
  {{- if and (not $pool.maxSurge) (not $pool.maxUnavailable) }}
    {{- fail (printf "pool %s could never update; set maxSurge or maxUnavailable above 0" .name) }}
  {{- end }}
  {{- if get ($pool.env | default dict) "SLOTSERVE_SSL_CERTFILE" }}
    {{- fail (printf "pool %s cannot serve TLS, as the router speaks plain HTTP; use ingress.tlsSecretName" .name) }}
  {{- end }}
  {{- if $pool.autoscaling.enabled }}
    {{- if not $.Values.monitoring.prometheusAddress }}
      {{- fail (printf "pool %s scales on a metric; set monitoring.prometheusAddress" .name) }}
    {{- end }}
    {{- if gt (int $pool.autoscaling.minReplicas) (int $pool.autoscaling.maxReplicas) }}
      {{- fail (printf "pool %s has minReplicas above maxReplicas" .name) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $pools .name $pool }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* What the server and its gate share. Neither sets `command`: an image's entrypoint may set up the vendor's paths. */}}
{{- define "slotserve.workerContainer" -}}
{{- $root := index . 0 }}
{{- $pool := index . 1 }}
{{- $resources := deepCopy $pool.resources }}
{{- if $pool.resourceName }}
  {{- $resources = mergeOverwrite $resources (dict "limits" (dict $pool.resourceName $pool.devices)) }}
{{- end -}}
image: {{ $pool.image | quote }}
resources: {{ toJson $resources }}
securityContext:
  {{- include "slotserve.containerSecurity" . | nindent 2 }}
env:
  - {name: SLOTSERVE_BACKEND, value: {{ $pool.backend | quote }}}
  - {name: SLOTSERVE_MODEL, value: {{ $pool.model | default $root.Values.model | quote }}}
  - {name: SLOTSERVE_SERVED_MODEL_NAME, value: {{ $root.Values.servedModelName | default $root.Values.model | quote }}}
  - {name: SLOTSERVE_PORT, value: "8000"}
  - {name: SLOTSERVE_SHUTDOWN_DELAY, value: "{{ int $pool.shutdownDelaySeconds }}"}
  - {name: SLOTSERVE_DRAIN_TIMEOUT, value: "{{ int $pool.drainSeconds }}"}
  {{- with $root.Values.apiKey }}
  {{- if .secretName }}
  - name: SLOTSERVE_API_KEY
    valueFrom:
      secretKeyRef: {name: {{ .secretName | quote }}, key: {{ .secretKey | quote }}}
  {{- end }}
  {{- end }}
  {{- range $name, $value := $pool.env }}
  - {name: {{ $name | quote }}, value: {{ include "slotserve.text" $value | quote }}}
  {{- end }}
envFrom: {{ toJson $pool.envFrom }}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- range $pool.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
