{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}
  annotations:
    {{- $streaming := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" "proxy-body-size" "32m" }}
    {{- $annotations := deepCopy .annotations }}
    {{- range $key, $value := $streaming }}
    {{- $annotations = merge $annotations (dict (print "nginx.ingress.kubernetes.io/" $key) $value) }}
    {{- end }}
    {{- toYaml $annotations | nindent 4 }}
spec:
  ingressClassName: {{ .className }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ required "ingress.tlsSecret needs ingress.host" .host | quote }}], secretName: {{ .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $.Release.Name }}-api, port: {number: 8000}}}}
{{- end }}
{{- end }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail "httpRoute.parentRefs must name a Gateway" }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $.Release.Name }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - backendRefs: [{name: {{ $.Release.Name }}-api, port: 8000}]
      timeouts: {request: 0s}  # no limit; many gateways default to 15 s, which cuts streams
{{- end }}
{{- end }}
