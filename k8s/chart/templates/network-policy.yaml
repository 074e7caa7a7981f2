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
    # Any port: Ray, the token streams, a gang's ranks and NIXL all choose theirs when they start.
    - from: [{podSelector: {matchLabels: {kimi-serve/release: {{ $.Release.Name }}}}}]
    - from:
        # KubeRay's Helm chart and its kustomize files both set `component`. The chart also sets
        # `name`, which still matches if it was installed with componentOverride.
        {{- $namespace := .operatorNamespace }}
        {{- range list "component" "name" }}
        - podSelector: {matchLabels: {app.kubernetes.io/{{ . }}: kuberay-operator}}
          namespaceSelector: {{ if $namespace }}{matchLabels: {kubernetes.io/metadata.name: {{ $namespace }}}}{{ else }}{}{{ end }}
        {{- end }}
      ports: [{port: 8265}]
    {{- if $.Values.monitoring.enabled }}
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ .prometheusNamespace }}}}}]
      ports: [{port: 8080}]
    {{- end }}
{{- end }}
{{- end }}
