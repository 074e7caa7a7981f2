{{/* Parts that the pods share. GROUP is .Values.head, .Values.cpu or .Values.gpu. */}}

{{- define "kimi.apiKeySecret" }}{{ .Values.secrets.apiKeys | default (printf "%s-api-keys" .Release.Name) }}{{ end }}
{{- define "kimi.rayTokenSecret" }}{{ .Values.secrets.rayToken | default (printf "%s-ray-token" .Release.Name) }}{{ end }}
{{- define "kimi.claim" }}{{ .Values.modelVolume.existingClaim | default (printf "%s-models" .Release.Name) }}{{ end }}

{{/* Takes (list GROUP LABELS). */}}
{{- define "kimi.podMetadata" -}}
{{- $group := index . 0 -}}
labels: {{ merge (dict) (index . 1) ($group.podLabels | default dict) | toJson }}
{{- with $group.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list $ GROUP). Who a pod runs as, and where. */}}
{{- define "kimi.pod" -}}
{{- $ := index . 0 }}{{ $group := index . 1 -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
enableServiceLinks: false
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- with get $group $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* A pod that runs once: the download, the test or the load test. It goes where CPU pods go. */}}
{{- define "kimi.taskPod" -}}
{{ include "kimi.pod" (list . (omit .Values.cpu "topologySpreadConstraints")) }}
automountServiceAccountToken: false
{{- end }}

{{- define "kimi.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kimi.unprivileged" -}}
securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{/* Takes maps of variables, of which later ones win. A value is a scalar or {valueFrom: ...}. */}}
{{- define "kimi.env" -}}
{{- $variables := dict }}
{{- range . }}{{ range $name, $value := . }}{{ $_ := set $variables $name $value }}{{ end }}{{ end -}}
env:
{{- range $name, $value := $variables }}
{{- if kindIs "map" $value }}
  - {{ merge (dict "name" $name) $value | toJson }}
{{- else }}
  - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{/* The variables of every Ray pod, as YAML. The operator starts Serve's controller, so the pods
must have the variables that the config gives it. */}}
{{- define "kimi.rayVariables" -}}
{{ (include "kimi.serveConfig" . | fromYaml).controller_options.runtime_env.env_vars | toYaml }}
RAY_USAGE_STATS_ENABLED: "0"
RAY_USAGE_STATS_REPORT_URL: none  # or Ray would report that it does not report
HF_HUB_CACHE: /models/hub
HF_HUB_OFFLINE: "1"
{{- end }}

{{/* The value of a variable that holds the API keys, as JSON. */}}
{{- define "kimi.apiKeys" -}}
{"valueFrom": {"secretKeyRef": {"name": {{ include "kimi.apiKeySecret" . | quote }}, "key": "keys"}}}
{{- end }}

{{/* Takes (list $ GROUP DOWNLOADS CACHE-FOLDER STOP-SECONDS). Holds a worker back until its files are there. */}}
{{- define "kimi.workerPod" -}}
{{- $ := index . 0 }}{{ $downloads := index . 2 }}{{ $cache := index . 3 -}}
{{ include "kimi.pod" (list $ (index . 1)) }}
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add (index . 4) 30 }}
{{- if or $.Values.modelVolume.download $cache }}
initContainers:
  - name: wait-for-files
    {{- include "kimi.image" $ | nindent 4 }}
    {{- include "kimi.unprivileged" $ | nindent 4 }}
    command:
      - bash
      - -euc
      - |
        for marker; do
          until [ -e "$marker" ]; do echo "waiting for $marker"; sleep 15; done
        done
        {{- if $cache }}
        mkdir -p -m 2775 /models/{{ $cache }}  # the kubelet would create it as root
        {{- end }}
      - wait-for-files
      {{- range $.Values.modelVolume.download | ternary $downloads list }}
      - {{ print .marker "." .files | quote }}
      {{- end }}
    resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 64Mi}}
    volumeMounts: [{name: models, mountPath: /models, readOnly: {{ not $cache }}}]
{{- end }}
{{- end }}

{{/*
Ray ends a node at once on SIGTERM. This stop hook first has Serve move the node's replicas, and
waits for them and for the node's proxy, which also carries streams of other pods' replicas.
It takes the seconds that all this may last.
*/}}
{{- define "kimi.stopHook" -}}
lifecycle:
  preStop:
    exec:
      command:
        - bash
        - -c
        - >-
          ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "pod deleted"
          --deadline-remaining-seconds {{ int . }} &&
          while grep -qsE '^ray::(ServeReplica|RayWorker|HAProxyManager|ProxyActor)' /proc/[0-9]*/cmdline;
          do sleep 2; done
{{- end }}

{{/* Takes a list of Kubernetes objects, and continues a YAML list with them. */}}
{{- define "kimi.items" }}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Not empty if the chart runs the store's database. */}}
{{- define "kimi.runsPostgres" }}
{{- $args := (first (include "kimi.serveConfig" . | fromYaml).applications).args }}
{{- if and (dig "store" true $args) (not .Values.secrets.storeUrl) }}true{{ end }}
{{- end }}

{{/* The variables that lead an Ingress to the store, as YAML. */}}
{{- define "kimi.storeVariables" -}}
{{- if .Values.secrets.storeUrl -}}
KIMI_STORE_URL: {valueFrom: {secretKeyRef: {name: {{ quote .Values.secrets.storeUrl }}, key: url}}}
{{- else if include "kimi.runsPostgres" . -}}
KIMI_STORE_URL: postgresql://kimi@{{ .Release.Name }}-store/kimi
PGPASSWORD: {valueFrom: {secretKeyRef: {name: {{ .Release.Name }}-store, key: password}}}
{{- end }}
{{- end }}
