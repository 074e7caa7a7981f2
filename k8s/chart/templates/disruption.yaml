{{- /* Losing a head that has no Redis reloads every model. */}}
{{- $units := include "kimi.gpuUnits" . | fromJson }}
{{- $kept := dict "head" (empty .Values.head.faultTolerance.redisAddress | ternary 1 0) "cpu" 1 "gpu" (mul $units.least $units.hosts) }}
{{- range include "kimi.gpuNeeds" . | fromJsonArray }}
{{- /* Serve moves a replica only off the pod of its actor. To evict another of its pods would kill it. */}}
{{- if gt (int .hosts) (int .ranks) }}{{ $_ := set $kept "gpu" 1000000 }}{{ end }}
{{- end }}
{{- range $group, $pods := $kept }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $group }}
spec:
  minAvailable: {{ $pods }}
  selector:
    matchLabels: {kimi-serve/release: {{ $.Release.Name }}, kimi-serve/group: {{ $group }}}
{{- end }}
