{{/* The pools with their defaults filled in, checked for what the schema cannot express. */}}
{{- define "slotserve.pools" -}}
{{- $relayed := eq (include "slotserve.front" .) "relay" }}
{{- if and .Values.targetItlMs (not $relayed) }}
  {{- fail "targetItlMs needs the relay, which asks again when a worker declines; set relay.image, and leave relay.standby off" }}
{{- end }}
{{- $pools := dict }}
{{- range .Values.pools }}
  {{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy .) }}
  {{- if hasKey $pools .name }}
    {{- fail (printf "two pools are called %s; rename one" .name) }}
  {{- end }}
  {{- if and ($.Values.relay).image (eq .name "relay") }}
    {{- fail "a pool cannot be called relay once relay.image is set; rename it" }}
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
  {{- if not (hasKey $pool "shutdownDelaySeconds") }}
    {{- /* The relay asks again for whatever reaches a worker that has gone. */}}
    {{- $_ := set $pool "shutdownDelaySeconds" (ternary 0 10 $relayed) }}
  {{- end }}
  {{- $_ := set $pools .name $pool }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* Not empty if the pools have roles. It refuses roles that could not serve. */}}
{{- define "slotserve.split" -}}
{{- $byRole := dict }}
{{- range include "slotserve.pools" . | fromJson }}
  {{- $_ := set $byRole (.role | default "none") .name }}
  {{- if and .role (hasKey (.env | default dict) "SLOTSERVE_KV_TRANSFER_SECRET") }}
    {{- fail (printf "pool %s gets SLOTSERVE_KV_TRANSFER_SECRET from kvTransfer.secretName; remove it from env" .name) }}
  {{- end }}
  {{- if and .role (eq .backend "trtllm") }}
    {{- fail (printf "pool %s cannot have a role, as trtllm keeps its KV cache to itself; use torch" .name) }}
  {{- end }}
{{- end }}
{{- if or $byRole.prefill $byRole.decode }}
  {{- with $byRole.none }}
    {{- fail (printf "pool %s would get no requests, as other pools have roles; set its role to prefill or decode" .) }}
  {{- end }}
  {{- range list "prefill" "decode" }}
    {{- if not (hasKey $byRole .) }}
      {{- fail (printf "no pool has the role %s; add one, or remove the roles" .) }}
    {{- end }}
  {{- end }}
  {{- if not (.Values.kvTransfer).secretName }}
    {{- fail "pools with roles know each other by a shared secret; set kvTransfer.secretName" }}
  {{- end }}
  {{- if and .Values.apiKey.secretName (ne (include "slotserve.front" .) "relay") }}
    {{- fail "with roles the router drops each request's API key; set relay.image, and leave relay.standby off" }}
  {{- end }}
  {{- true }}
{{- end }}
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
  {{- if $root.Values.apiKey.secretName }}
  - {{ include "slotserve.secretVariable" (list "SLOTSERVE_API_KEY" $root.Values.apiKey) }}
  {{- end }}
  {{- with $root.Values.targetItlMs }}
  - {name: SLOTSERVE_TARGET_ITL_MS, value: {{ include "slotserve.text" . | quote }}}
  {{- end }}
  {{- if $pool.role }}
  - {{ include "slotserve.secretVariable" (list "SLOTSERVE_KV_TRANSFER_SECRET" $root.Values.kvTransfer) }}
  {{- end }}
  {{- $env := $pool.env | default dict }}
  {{- $flags := $root.Values.router.flags | default dict }}
  {{- $policy := and $pool.role (get $flags "prefill-policy") | default $flags.policy }}
  {{- /* The router listens to no decode worker, and trtllm has no events. */}}
  {{- if and (eq (toString $policy) "kv_aware") (ne (toString $pool.role) "decode") (ne $pool.backend "trtllm") }}
    {{- $events := dict "enable_kv_cache_events" true "replay_endpoint" "tcp://*:5558" }}
    {{- $env = mergeOverwrite (dict "SLOTSERVE_KV_EVENTS_CONFIG" (toJson $events)) $env }}
  {{- end }}
  {{- range $name, $value := $env }}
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
