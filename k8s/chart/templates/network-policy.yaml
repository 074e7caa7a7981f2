{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}
spec:
  podSelector: {matchLabels: {kimi-serve/release: {{ $.Release.Name }}}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - from: [{podSelector: {matchLabels: {kimi-serve/release: {{ $.Release.Name }}}}}]
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: kuberay-operator}}
          namespaceSelector: {{ if .operatorNamespace }}{matchLabels: {kubernetes.io/metadata.name: {{ .operatorNamespace }}}}{{ else }}{}{{ end }}
      ports: [{port: 8265}]
    {{- if $.Values.monitoring.enabled }}
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ .prometheusNamespace }}}}}]
      ports: [{port: 8080}]
    {{- end }}
{{- end }}
{{- end }}
