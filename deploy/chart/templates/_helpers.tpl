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

{{/* Takes a component's labels. */}}
{{- define "slotserve.spread" -}}
- maxSkew: 1
  topologyKey: kubernetes.io/hostname
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    matchLabels:
      {{- . | nindent 6 }}
{{- end }}

{{/* Takes a name, labels, and how many pods a node drain may take at once. */}}
{{- define "slotserve.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ index . 0 }}
  labels:
    {{- index . 1 | nindent 4 }}
spec:
  maxUnavailable: {{ index . 2 | int }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- index . 1 | nindent 6 }}
{{- end }}

{{/* Takes a variable's name, and values with secretName and secretKey. */}}
{{- define "slotserve.secretVariable" -}}
{{- $secret := index . 1 }}
{{- dict "name" (index . 0) "valueFrom" (dict "secretKeyRef" (dict "name" $secret.secretName "key" $secret.secretKey)) | toJson }}
{{- end }}

{{/*
The component that takes clients' requests. `helm upgrade --reuse-values` leaves out the defaults that are newer than the
release, so here and elsewhere, (.Values.relay).image and its like must bear a missing map.
*/}}
{{- define "slotserve.front" -}}
{{ if and (.Values.relay).image (not .Values.relay.standby) }}relay{{ else }}router{{ end }}
{{- end }}
