{{/* The Serve config, and what follows from it. */}}

{{/* The file in configs/, with the values merged over it. */}}
{{- define "kimi.serveConfig" -}}
{{- $text := .Files.Get (printf "configs/%s.yaml" .Values.config) }}
{{- if not $text }}{{ fail (printf "config: there is no configs/%s.yaml" .Values.config) }}{{ end }}
{{- $config := fromYaml $text }}
{{- $_ := set $config.http_options "host" "0.0.0.0" }}
{{- $application := first $config.applications }}

{{- include "kimi.merge" (list $application.args .Values.args) }}
{{- if .Values.allowAnonymous }}{{ $_ := set $application.args "allow_anonymous" true }}{{ end }}

{{- /* The Prefill deployment exists just when args has a prefill block, which may be empty. */}}
{{- $stages := list }}{{ $prefill := dict "name" "Prefill" }}
{{- range $application.deployments }}
{{- if eq .name "Prefill" }}{{ $prefill = . }}{{ else }}{{ $stages = append $stages . }}{{ end }}
{{- end }}
{{- if hasKey $application.args "prefill" }}{{ $stages = append $stages $prefill }}{{ end }}
{{- $_ = set $application "deployments" $stages }}

{{- $names := list }}
{{- range $application.deployments }}
{{- $names = append $names .name }}
{{- include "kimi.overrideDeployment" (list $ . (get $.Values.deployments .name | default dict)) }}
{{- end }}
{{- range $name, $_ := .Values.deployments }}
{{- if not (has $name $names) }}{{ fail (printf "deployments: there is none named %s" $name) }}{{ end }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* Takes (list TARGET CHANGES), and changes TARGET. Maps are merged, and a null removes a key. */}}
{{- define "kimi.merge" }}
{{- $target := index . 0 }}
{{- range $key, $value := index . 1 }}
{{- if kindIs "invalid" $value }}{{ $_ := unset $target $key }}
{{- else if and (kindIs "map" $value) (kindIs "map" (get $target $key)) }}{{ include "kimi.merge" (list (get $target $key) $value) }}
{{- else }}{{ $_ := set $target $key $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ DEPLOYMENT CHANGES), and changes DEPLOYMENT. */}}
{{- define "kimi.overrideDeployment" }}
{{- $ := index . 0 }}{{ $deployment := index . 1 }}{{ $changes := index . 2 }}
{{- /* Serve refuses a fixed number of replicas beside autoscaling_config. */}}
{{- $isFixed := not (has (toString $changes.num_replicas) (list "<nil>" "auto")) }}
{{- if and $isFixed $changes.autoscaling_config }}
{{- fail (printf "deployments.%s: set num_replicas or autoscaling_config, not both" $deployment.name) }}
{{- else if $isFixed }}{{ $_ := unset $deployment "autoscaling_config" }}
{{- else if $changes.autoscaling_config }}{{ $_ := unset $deployment "num_replicas" }}
{{- end }}
{{- include "kimi.merge" (list $deployment $changes) }}

{{- if has $deployment.name (list "Engine" "Prefill") }}
{{- /* On a pod that is going, Serve stops a replica this long before the pod's deadline. */}}
{{- $_ := merge $deployment (dict "graceful_shutdown_timeout_s" (int $.Values.drainSeconds)) }}
{{- else }}
{{- $replicas := include "kimi.replicas" $deployment | fromJson }}
{{- if and $deployment.autoscaling_config (not (hasKey ($changes.autoscaling_config | default dict) "min_replicas")) }}
{{- $_ := set $deployment.autoscaling_config "min_replicas" (min $replicas.max (max $replicas.min 2)) }}
{{- end }}
{{- /* Serve spreads replicas only over the pods that are up at the time. A rollout needs a spare. */}}
{{- if and (gt (int $.Values.cpu.maxReplicas) (int $replicas.max)) (not (hasKey $changes "max_replicas_per_node")) }}
{{- $_ := set $deployment "max_replicas_per_node" 1 }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a deployment. Gives {min, max} as JSON, with Serve's defaults. */}}
{{- define "kimi.replicas" }}
{{- if or .autoscaling_config (eq (toString .num_replicas) "auto") }}
{{- $scaling := .autoscaling_config | default dict }}
{{- dict "min" (dig "min_replicas" 1 $scaling) "max" (dig "max_replicas" (.num_replicas | empty | ternary 1 100) $scaling) | toJson }}
{{- else }}
{{- dict "min" (dig "num_replicas" 1 .) "max" (dig "num_replicas" 1 .) | toJson }}
{{- end }}
{{- end }}

{{/*
What the Engine and any Prefill need, as JSON: [{name, gpus, hosts, ranks, min}]. The unit is a
replica, or a whole gang, and `min` counts units.
*/}}
{{- define "kimi.gpuNeeds" }}
{{- $application := first (include "kimi.serveConfig" . | fromYaml).applications }}
{{- $perNode := int .Values.gpu.perNode }}
{{- $needs := list }}
{{- range $application.deployments }}{{ if has .name (list "Engine" "Prefill") }}
{{- $engine := deepCopy $application.args.engine }}
{{- if eq .name "Prefill" }}{{ include "kimi.merge" (list $engine $application.args.prefill.engine) }}{{ end }}
{{- $pipeline := int ($engine.pipeline_parallel_size | default 1) }}
{{- $ranks := int ($engine.data_parallel_size | default 1) }}
{{- $tensor := mul ($engine.tensor_parallel_size | default 1) ($engine.prefill_context_parallel_size | default 1) }}
{{- $gpus := mul $tensor $pipeline $ranks }}
{{- $hosts := div (add $gpus $perNode -1) $perNode }}
{{- if mod $gpus $hosts }}
{{- fail (printf "gpu.perNode: %d GPUs do not divide evenly over %d nodes" $gpus $hosts) }}
{{- end }}
{{- if and (eq $pipeline 1) (mod (div $gpus $hosts) $tensor) }}
{{- fail (printf "gpu.perNode: a tensor-parallel group of %d GPUs must fit on one node; lower args.engine.tensor_parallel_size and raise pipeline_parallel_size" $tensor) }}
{{- end }}
{{- $min := div (add (include "kimi.replicas" . | fromJson).min $ranks -1) $ranks }}
{{- $needs = append $needs (dict "name" .name "gpus" $gpus "hosts" $hosts "ranks" $ranks "min" $min) }}
{{- end }}{{ end }}
{{- toJson $needs }}
{{- end }}

{{/*
The group of GPU pods, as JSON. It serves the Engine and the Prefill, and grows by the larger of their
units: {gpus, hosts}. `least` of those hold one of each, and `min` the config's least numbers.
*/}}
{{- define "kimi.gpuUnits" }}
{{- $needs := include "kimi.gpuNeeds" . | fromJsonArray }}
{{- $gpus := 0 }}{{ $hosts := 1 }}{{ $min := 0 }}
{{- range $needs }}{{ if gt (int .gpus) $gpus }}{{ $gpus = int .gpus }}{{ $hosts = int .hosts }}{{ end }}{{ end }}
{{- range $needs }}{{ $fit := div $gpus .gpus }}{{ $min = add $min (div (add .min $fit -1) $fit) }}{{ end }}
{{- dict "gpus" $gpus "hosts" $hosts "least" (len $needs) "min" $min | toJson }}
{{- end }}

{{- define "kimi.args" -}}
{{- (first (include "kimi.serveConfig" . | fromYaml).applications).args | toYaml }}
{{- end }}

{{/* Refuses a key that the server would refuse, but only after the download. */}}
{{- define "kimi.checkArgs" }}
{{- $known := .Files.Get "files/args-keys.yaml" | fromYaml }}
{{- $args := .Values.args }}
{{- range $place, $given := dict "args" $args "args.limits" $args.limits "args.engine" $args.engine "args.prefill" $args.prefill "args.prefill.engine" ($args.prefill).engine }}
{{- range $key, $_ := $given }}
{{- if not (has $key (get $known (replace "prefill.engine" "engine" $place))) }}
{{- fail (printf "%s has no key %q; the chart's files/args-keys.yaml lists its keys" $place $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The name under which the model is listed: the first that is no pattern. */}}
{{- define "kimi.modelName" }}
{{- $names := list }}
{{- range (include "kimi.args" . | fromYaml).served_model_name | default "kimi" | toStrings }}
{{- if not (contains "*" .) }}{{ $names = append $names . }}{{ end }}
{{- end }}
{{- first $names }}
{{- end }}

{{/*
What the download Job fetches, as JSON: [{name, revision, files, marker, forCpu}]. It mirrors
Settings.hub_repositories. `files` is "tokenizer" or "weights", and the Job ends each download by
creating the file MARKER.FILES. Existing volumes have these markers, so their names must stay.
*/}}
{{- define "kimi.downloads" }}
{{- $args := include "kimi.args" . | fromYaml }}
{{- $engine := $args.engine }}
{{- $worker := $args.worker | default "gpu" }}
{{- $tokenizer := $args.tokenizer | default $args.model }}
{{- $revision := $engine.tokenizer_revision | default (eq $tokenizer $args.model | ternary $engine.revision "") }}
{{- $wanted := list (dict "name" $tokenizer "revision" $revision "files" "tokenizer" "forCpu" true) }}
{{- if ne $worker "replay" }}
{{- $wanted = append $wanted (dict "name" $engine.tokenizer "revision" $engine.tokenizer_revision "files" "tokenizer") }}
{{- $wanted = append $wanted (dict "name" $args.model "revision" $engine.revision "files" "weights") }}
{{- end }}
{{- if and (eq $worker "gpu") $engine.speculative_config }}
{{- $draft := $engine.speculative_config }}
{{- $wanted = append $wanted (dict "name" $draft.model "revision" $draft.revision "files" "weights") }}
{{- end }}
{{- $downloads := list }}
{{- range $wanted }}
{{- if regexMatch `^\w[\w.-]*/[\w.-]+$` (toString .name) }}
{{- $_ := set . "revision" (.revision | default "main" | toString) }}
{{- $label := eq .revision "main" | ternary .name (print .name "@" .revision) }}
{{- $_ = set . "marker" (print "/models/" (replace "/" "--" $label)) }}
{{- $downloads = append $downloads . }}
{{- end }}
{{- end }}
{{- toJson $downloads }}
{{- end }}

{{/* Takes a Kubernetes quantity, such as 64Gi. Gives its bytes. */}}
{{- define "kimi.bytes" }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $text := kindIs "string" . | ternary . (toJson .) }}
{{- $unit := regexFind "[A-Za-z]*$" $text }}
{{- if not (hasKey $units $unit) }}{{ fail (printf "%s is no amount of memory; write it like 64Gi" $text) }}{{ end }}
{{- mulf (trimSuffix $unit $text) (get $units $unit) | int64 }}
{{- end }}

{{/*
A GPU pod's {memory, sharedMemory}, as JSON. KV offload lives in /dev/shm, which counts as the pod's
memory. Under the Ray executor, vLLM wants room for all of it on each of an Engine's nodes.
*/}}
{{- define "kimi.gpuMemory" }}
{{- $engine := (include "kimi.args" . | fromYaml).engine }}
{{- $connector := ($engine.kv_transfer_config).kv_connector_extra_config }}
{{- $offload := $engine.kv_offloading_size | default (divf (($connector).cpu_bytes_to_use | default 0) 1073741824) | ceil | int }}
{{- if ne ($engine.kv_offloading_backend | default "native") "native" }}{{ $offload = 0 }}{{ end }}
{{- /* Each of a gang's ranks has a tier of its own, and several can share a pod. */}}
{{- $hosts := (first (include "kimi.gpuNeeds" . | fromJsonArray)).hosts }}
{{- $offload = mul $offload (max 1 (div ($engine.data_parallel_size | default 1) $hosts)) }}
{{- $memory := .Values.gpu.resources.memory | default (printf "%dGi" (add 700 $offload)) }}
{{- $shared := .Values.gpu.sharedMemory | default (printf "%dGi" (add 64 $offload)) }}
{{- $needed := dict "gpu.resources.memory" $memory }}
{{- if eq (($engine.kv_transfer_config).kv_connector | default "OffloadingConnector") "OffloadingConnector" }}
{{- $_ := set $needed "gpu.sharedMemory" $shared }}
{{- end }}
{{- range $key, $size := $needed }}
{{- if and $offload (le (include "kimi.bytes" $size | int64) (mul $offload 1073741824)) }}
{{- fail (printf "%s: %v cannot hold %d GiB of KV offload; set it to \"\" to size it from the config" $key $size $offload) }}
{{- end }}
{{- end }}
{{- /* With `host_cache` the Engine sizes its tier from what the node has, so nothing limits the pod. */}}
{{- $isElastic := and (include "kimi.args" . | fromYaml).host_cache (not $offload) (not (hasKey $engine "kv_offloading_size")) (not .Values.gpu.resources.memory) (not .Values.gpu.sharedMemory) }}
{{- dict "memory" $memory "sharedMemory" $shared "isElastic" $isElastic | toJson }}
{{- end }}
