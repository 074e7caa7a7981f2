# NOT Kimi: the replay worker, as one gang of two data-parallel ranks.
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
        data_parallel_size: 2
        enable_expert_parallel: true
        enable_prefill_hold: true
        max_model_len: 262144
        max_num_seqs: 256
        max_num_batched_tokens: 16384
    deployments:
      - name: Ingress
        autoscaling_config: {max_replicas: 2, target_ongoing_requests: 400, upscale_delay_s: 10}
      - name: Renderer
        autoscaling_config: {max_replicas: 2, target_ongoing_requests: 8, upscale_delay_s: 40}
      - name: Parser
        autoscaling_config: {max_replicas: 2, target_ongoing_requests: 600, upscale_delay_s: 10}
      - {name: Engine, num_replicas: 2, max_surge_percent: 100}  # one for each rank

# Sets Ray Serve up for this server (docs/configuration.md). `kimi-serve run` does not need it.
controller_options:
  runtime_env:
    env_vars:
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: app.launch.environment.apply
      RAY_worker_niceness: "0"
