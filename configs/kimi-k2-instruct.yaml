# Kimi K2 Instruct on two nodes of 8 H200 GPUs each.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1
  port: 8000

# Serve's fast path: HAProxy in front, and gRPC between replicas. docs/configuration.md explains each.
controller_options:
  runtime_env:
    env_vars: &transport
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_LOG_TO_STDERR: "1"
      RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "536870912"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
      RAY_SERVE_HAPROXY_METRICS_ENABLED: "0"
      RAY_SERVE_HAPROXY_TUNE_BUFSIZE: "65536"
      MALLOC_MMAP_THRESHOLD_: "8388608"
      MALLOC_TRIM_THRESHOLD_: "33554432"

applications:
  - name: kimi
    route_prefix: /
    import_path: app.main:build
    runtime_env:
      env_vars:
        <<: *transport
        VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: "1800"  # a long prefill crosses both nodes in one step
    args:
      model: moonshotai/Kimi-K2-Instruct-0905
      served_model_name: kimi
      stall_timeout_s: 1830
      engine:
        tensor_parallel_size: 8
        pipeline_parallel_size: 2
        decode_context_parallel_size: 8
        distributed_executor_backend: ray
        trust_remote_code: true
        distributed_timeout_seconds: 7200  # ranks load at different speeds
        kv_cache_dtype: fp8
        max_model_len: 262144
        max_num_seqs: 256
        max_num_batched_tokens: 8192
    deployments:
      - name: Ingress
        ray_actor_options: {num_cpus: 1}
        max_surge_percent: 100
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 400
          upscale_delay_s: 10
          downscale_delay_s: 300
      - name: Renderer
        ray_actor_options: {num_cpus: 1}
        max_surge_percent: 100
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 8
          upscale_delay_s: 40
          downscale_delay_s: 300
      - name: Parser
        ray_actor_options: {num_cpus: 1}
        max_surge_percent: 100
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 600
          upscale_delay_s: 10
          downscale_delay_s: 300
      - name: Engine
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          policy: {policy_function: "app.scaling:engine_replicas"}
          look_back_period_s: 60
          # A replica takes ten minutes to load: do not add one for a blip, nor drop one in a lull.
          upscale_delay_s: 60
          downscale_delay_s: 1800
