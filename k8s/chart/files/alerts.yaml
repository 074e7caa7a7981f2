# docs/operations.md says what to do about each. The chart replaces the release's placeholder.
groups:
  - name: kimi-serve
    rules:
      - alert: KimiStageDown
        expr: count(count by (stage) (ray_kimi_open_requests{release="$release",stage!="Prefill"})) < 3 or absent(ray_kimi_open_requests{release="$release"})
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "The Ingress, the Parser or the Engine has had no replica for longer than a model load."}
      - alert: KimiRequestsLost
        expr: sum(rate(ray_kimi_requests_total{release="$release",outcome=~"failed|unavailable"}[5m])) / sum(rate(ray_kimi_requests_total{release="$release"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "More than 1% of requests end in a server error."}
      - alert: KimiOverloaded
        expr: sum(rate(ray_kimi_requests_total{release="$release",outcome="overloaded"}[5m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Requests have been refused for longer than it takes to add an Engine."}
      - alert: KimiReplicasDying
        # A counter's series starts at its first failover, so increase() alone would miss that one.
        expr: >-
          sum by (stage) (increase(ray_kimi_failovers_total{release="$release"}[15m]) > 0
          or (ray_kimi_failovers_total{release="$release"} unless ray_kimi_failovers_total{release="$release"} offset 15m)) > 0
        labels: {severity: warning}
        annotations: {summary: "Streams had to resume after losing a {{ $labels.stage }} replica."}
      - alert: KimiInvalidToolCalls
        expr: sum(rate(ray_kimi_tool_calls_total{release="$release",outcome="invalid"}[30m])) / sum(rate(ray_kimi_tool_calls_total{release="$release"}[30m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "More than 1% of tool calls are invalid."}
      - alert: KimiFaultyTurns
        expr: sum(rate(ray_kimi_faulty_turns_total{release="$release"}[30m])) / sum(rate(ray_kimi_requests_total{release="$release",outcome="ok"}[30m])) > 0.02
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "More than 2% of turns are empty or repeat themselves."}
      - alert: KimiSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(ray_kimi_first_token_seconds_bucket{release="$release",stage="total"}[10m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The 95th percentile of the time to first token is over 30 s."}
      - alert: KimiCacheFull
        expr: max(ray_vllm_kv_cache_usage_perc{release="$release"}) > 0.95
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Running requests fill an Engine's KV cache, so vLLM preempts them."}
      - alert: KimiConversationsWaiting
        expr: sum(ray_kimi_conversations{release="$release",state="waiting"}) > 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Conversations have been waiting for KV cache for longer than it takes to add an Engine."}
      - alert: KimiCacheThrashing
        expr: >-
          sum(rate(ray_kimi_tokens_total{release="$release",kind="cached"}[10m])) / sum(rate(ray_kimi_tokens_total{release="$release",kind="prompt"}[10m])) < 0.5
          and max(ray_kimi_conversation_cache_usage{release="$release"}) > 0.7
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Live conversations fill the KV cache, and under half of prompt tokens are cached."}
      - alert: KimiOffloadNotRestoring
        expr: >-
          sum(rate(ray_vllm_external_prefix_cache_queries_total{release="$release"}[30m])) > 0
          and max(ray_kimi_conversation_cache_usage{release="$release"}) > 0.7
          unless sum(rate(ray_vllm_external_prefix_cache_hits_total{release="$release"}[30m])) > 0
          unless count(ray_kimi_remote_prefills_total{release="$release"})
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Live conversations fill the KV cache, but nothing is restored from host memory."}
      - alert: KimiPrefillFallbacks
        expr: >-
          sum(rate(ray_kimi_remote_prefills_total{release="$release",result!="transferred"}[15m]))
          / sum(rate(ray_kimi_remote_prefills_total{release="$release"}[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the prompts sent to the Prefill deployment are prefilled in an Engine instead, where they stall its streams."}
      - alert: KimiDraftsRejected
        expr: >-
          (sum(rate(ray_vllm_spec_decode_num_accepted_tokens_total{release="$release"}[30m])) or vector(0))
          / sum(rate(ray_vllm_spec_decode_num_draft_tokens_total{release="$release"}[30m])) < 0.15
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Under 15% of draft tokens are accepted, so speculative decoding likely costs more than it saves."}
      - alert: KimiSlowStreams
        expr: >-
          histogram_quantile(0.5, sum by (le) (rate(ray_kimi_stream_tokens_per_second_bucket{release="$release"}[15m]))) < 20
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The median turn decodes under 20 tokens a second, and no new Engine replica has mended that."}
      - alert: KimiKeysFileBroken
        expr: max(ray_kimi_keys_file_broken{release="$release"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The keys file cannot be used. Its last good keys are still in force, but a new Ingress replica cannot start."}
