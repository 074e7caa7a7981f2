{{- range list "cpu" "gpu" "head" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
spec:
  # The last pod of a group is never evicted. Losing a head that has no Redis reloads every model.
  minAvailable: {{ if and (eq . "head") $.Values.head.faultTolerance.redisAddress }}0{{ else }}1{{ end }}
  selector:
    matchLabels: {kimi-serve/release: {{ $.Release.Name }}, kimi-serve/group: {{ . }}}
{{- end }}
