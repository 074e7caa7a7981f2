# NOT Kimi: the replay worker, with a prefill/decode split over NIXL.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: moonshotai/Kimi-K2.6  # only its vocabulary is read, unless `tokenizer` is set
      served_model_name: [kimi, moonshotai/Kimi-K2.6, "claude-*"]
      family: k2.6
      worker: replay
      replay_step_ms: 20
      resume_wait_s: 180
      stall_timeout_s: 30
      engine:
        max_model_len: 262144
        max_num_seqs: 256
        max_num_batched_tokens: 16384
      prefill:
        min_tokens: 2048  # uncached; a shorter prompt stays in the Engine
        engine:  # over the arguments above
          max_num_batched_tokens: 8192
    deployments:
      - name: Ingress
        autoscaling_config: {max_replicas: 2, target_ongoing_requests: 400, upscale_delay_s: 10}
      - name: Renderer
        autoscaling_config: {max_replicas: 2, target_ongoing_requests: 8, upscale_delay_s: 40}
      - name: Parser
        autoscaling_config: {max_replicas: 2, target_ongoing_requests: 600, upscale_delay_s: 10}
      - {name: Engine, num_replicas: 1, max_surge_percent: 100}
      - name: Prefill
        max_surge_percent: 100
        autoscaling_config: {max_replicas: 2, target_ongoing_requests: 4, upscale_delay_s: 60}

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
