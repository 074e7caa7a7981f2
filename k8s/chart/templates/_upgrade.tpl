{{/*
What `helm upgrade` must know of the running release. KubeRay ignores some changes to a RayService,
so those are refused, each with the command that makes it. `helm template` sees no release.
*/}}

{{/* Takes (list $ SERVE-CONFIG CLUSTER-DIGEST), and may change SERVE-CONFIG. */}}
{{- define "kimi.followRunningRelease" }}
{{- $ := index . 0 }}{{ $config := index . 1 }}{{ $digest := index . 2 }}
{{- $kubectl := print "kubectl -n " $.Release.Namespace }}
{{- $service := lookup "ray.io/v1" "RayService" $.Release.Namespace $.Release.Name }}
{{- if $service }}
{{- include "kimi.checkService" (list $ $kubectl $service) }}
{{- with dig "status" "activeServiceStatus" "rayClusterName" "" $service }}
{{- with lookup "ray.io/v1" "RayCluster" $.Release.Namespace . }}
{{- if eq $digest (dig "template" "metadata" "annotations" "kimi-serve/cluster" "" .spec.headGroupSpec) }}
{{- include "kimi.checkCpuBounds" (list $ $kubectl .) }}
{{- else if eq $.Values.upgradeStrategy "None" }}
{{- fail (printf "this change needs a new Ray cluster, which `upgradeStrategy: None` never starts. Stop the server with `%s delete rayservice %s --cascade=foreground`, and upgrade again. The keys and the volumes stay" $kubectl $.Release.Name) }}
{{- else }}
{{- include "kimi.keepEngines" (list $ $config .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ KUBECTL RAYSERVICE). */}}
{{- define "kimi.checkService" }}
{{- $ := index . 0 }}{{ $wanted := $.Values.service }}
{{- $earlier := dig "spec" "serveService" "metadata" "annotations" dict (index . 2) }}
{{- $live := lookup "v1" "Service" $.Release.Namespace (print $.Release.Name "-api") }}
{{- if $live }}
{{- $has := $live.metadata.annotations | default dict }}{{ $changes := dict }}
{{- range $key, $_ := $earlier }}
{{- if and (hasKey $has $key) (not (hasKey $wanted.annotations $key)) }}{{ $_ := set $changes $key nil }}{{ end }}
{{- end }}
{{- range $key, $value := $wanted.annotations }}
{{- if ne (get $has $key) $value }}{{ $_ := set $changes $key $value }}{{ end }}
{{- end }}
{{- if or $changes (ne $live.spec.type $wanted.type) }}
{{- $patch := dict "metadata" (dict "annotations" $changes) "spec" (dict "type" $wanted.type) }}
{{- fail (printf "service: KubeRay does not change a Service that exists. Run `%s patch service %s --type=merge -p '%s'`, and upgrade again" (index . 1) $live.metadata.name (toJson $patch | replace "'" `\u0027`)) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ KUBECTL RAYCLUSTER). */}}
{{- define "kimi.checkCpuBounds" }}
{{- $wanted := (index . 0).Values.cpu }}{{ $cluster := index . 2 }}{{ $patch := list }}
{{- range $bound := list "minReplicas" "maxReplicas" }}
{{- if ne (get $wanted $bound | int) (get (first $cluster.spec.workerGroupSpecs) $bound | int) }}
{{- $patch = append $patch (dict "op" "replace" "path" (print "/spec/workerGroupSpecs/0/" $bound) "value" (get $wanted $bound)) }}
{{- end }}
{{- end }}
{{- if $patch }}
{{- fail (printf "cpu: KubeRay does not change a running cluster's numbers of pods. Run `%s patch raycluster %s --type=json -p '%s'`, and upgrade again" (index . 1) $cluster.metadata.name (toJson $patch)) }}
{{- end }}
{{- end }}

{{/*
Takes (list $ SERVE-CONFIG RAYCLUSTER). A new cluster gets all the traffic at once, so it starts with
the Engines that the old one's GPU pods hold beside the Prefill's least number.
*/}}
{{- define "kimi.keepEngines" }}
{{- $ := index . 0 }}{{ $units := include "kimi.gpuUnits" $ | fromJson }}
{{- $added := sub (last (index . 2).spec.workerGroupSpecs).replicas $units.min }}
{{- $deployments := (first (index . 1).applications).deployments }}
{{- range $need := include "kimi.gpuNeeds" $ | fromJsonArray }}
{{- range $deployments }}
{{- if and (eq $need.name "Engine") (eq .name "Engine") .autoscaling_config (gt $added 0) }}
{{- $count := mul $need.ranks (add $need.min (mul $added (div $units.gpus $need.gpus))) }}
{{- $_ := merge .autoscaling_config (dict "initial_replicas" (min $count (include "kimi.replicas" . | fromJson).max)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
