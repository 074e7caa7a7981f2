groups:
  - name: kimi-serve
    rules:
      - alert: KimiStageDown
        expr: count(count by (stage) (ray_kimi_open_requests{release="$release"})) < 3 or absent(ray_kimi_open_requests{release="$release"})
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
        annotations: {summary: "Requests are still being refused, after the time that scaling up takes."}
      - alert: KimiReplicasDying
        expr: sum by (stage) (increase(ray_kimi_failovers_total{release="$release"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Streams had to resume after losing a {{ $labels.stage }} replica."}
      - alert: KimiInvalidToolCalls
        expr: sum(rate(ray_kimi_tool_calls_total{release="$release",outcome="invalid"}[30m])) / sum(rate(ray_kimi_tool_calls_total{release="$release"}[30m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "More than 1% of tool calls are invalid."}
      - alert: KimiSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(ray_kimi_first_token_seconds_bucket{release="$release",stage="total"}[10m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "One request in twenty waits over 30 s for its first token."}
      - alert: KimiCacheFull
        expr: max(ray_vllm_kv_cache_usage_perc{release="$release"}) > 0.95
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "An Engine's KV cache is full, so requests are being preempted."}
