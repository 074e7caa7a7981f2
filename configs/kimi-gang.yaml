# Kimi K2.6 as a gang of 16 data-parallel ranks with expert parallelism, on two nodes of 8 H200 GPUs.
# vLLM's recipes publish this layout. It suits many short prompts, not agents: see docs/layouts.md.
# HAProxy must reach replicas on the other node, so it listens on every address: set API keys.
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: moonshotai/Kimi-K2.6
      served_model_name: [kimi, moonshotai/Kimi-K2.6, "claude-*"]
      keep_reasoning: false  # true lengthens prompts, but a new user message keeps them cached
      engine:
        data_parallel_size: 16
        enable_expert_parallel: true
        distributed_executor_backend: ray
        trust_remote_code: true
        distributed_timeout_seconds: 7200  # ranks load at different speeds
        max_model_len: 262144
        max_num_seqs: 256
        max_num_batched_tokens: 8192
        gpu_memory_utilization: 0.85
    deployments:
      - name: Ingress
        autoscaling_config: {max_replicas: 8, target_ongoing_requests: 400, upscale_delay_s: 10}
      - name: Renderer
        autoscaling_config: {max_replicas: 8, target_ongoing_requests: 8, upscale_delay_s: 40}
      - name: Parser
        autoscaling_config: {max_replicas: 8, target_ongoing_requests: 600, upscale_delay_s: 10}
      - name: Engine
        autoscaling_config:
          min_replicas: 16  # each rank is a replica, so these are one gang and two
          max_replicas: 32
          policy: {policy_function: "app.scaling:engine_replicas"}
          look_back_period_s: 60
          # A replica takes ten minutes to load, so short peaks and lulls are ignored.
          upscale_delay_s: 60
          downscale_delay_s: 1800

# Serve reads these only from its environment. docs/configuration.md says what each is for.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: app.launch.controller.on_start
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_LOG_TO_STDERR: "1"
      RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "536870912"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      RAY_SERVE_HAPROXY_METRICS_ENABLED: "0"
      RAY_SERVE_HAPROXY_TUNE_BUFSIZE: "65536"
      RAY_worker_niceness: "0"
