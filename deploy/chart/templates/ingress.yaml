{{- with .Values.ingress }}
{{- if .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}
  labels:
    {{- include "slotserve.labels" (list $ (include "slotserve.front" $)) | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecretName }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          # Only the API: metrics need no key, nor do the router's routes that add and remove workers.
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}, port: {name: http}}
{{- end }}
{{- end }}
