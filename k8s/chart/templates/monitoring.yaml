{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector: {matchLabels: {kimi-serve/release: {{ .Release.Name }}}}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      authorization: {credentials: {name: {{ include "kimi.rayTokenSecret" . }}, key: auth_token}}
      relabelings: [{targetLabel: release, replacement: {{ .Release.Name }}}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "$release" .Release.Name | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {grafana_dashboard: "1"}
data:
  {{ .Release.Name }}.json: |
    {{- .Files.Get "files/dashboard.json" | replace "$release" .Release.Name | nindent 4 }}
{{- end }}
