# NOT Kimi: a small model on the CPU, for a first run on any Linux machine.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      served_model_name: [kimi, HuggingFaceTB/SmolLM2-135M-Instruct, "claude-*"]
      worker: cpu
      resume_wait_s: 180
      engine:
        max_model_len: 8192
        max_num_seqs: 16
        max_num_batched_tokens: 512
    deployments:
      - {name: Ingress, num_replicas: 1}
      - {name: Renderer, num_replicas: 1}
      - {name: Parser, num_replicas: 1}
      - {name: Engine, num_replicas: 1}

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
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "1"  # or Ctrl-C takes half a minute
