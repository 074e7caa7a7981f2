{{- $generated := dict }}
{{- if not (or .Values.secrets.apiKeys .Values.allowAnonymous) }}{{ $_ := set $generated "keys" (include "kimi.apiKeySecret" .) }}{{ end }}
{{- if not .Values.secrets.rayToken }}{{ $_ := set $generated "auth_token" (include "kimi.rayTokenSecret" .) }}{{ end }}
{{- if include "kimi.runsPostgres" . }}{{ $_ := set $generated "password" (print .Release.Name "-store") }}{{ end }}
{{- range $key, $name := $generated }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  annotations: {helm.sh/resource-policy: keep}  # clients hold the key, so an uninstall keeps it
data:
  {{- /* An upgrade keeps the value that is in use. */}}
  {{ $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) (lookup "v1" "Secret" $.Release.Namespace $name) }}
{{- end }}
