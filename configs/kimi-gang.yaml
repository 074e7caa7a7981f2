# Kimi K2.6 as a gang of 16 data-parallel ranks with expert parallelism, on two nodes of 8 H200 GPUs.
# vLLM's recipes publish this layout. It suits many short prompts, not agents: see docs/layouts.md.
# HAProxy must reach replicas on the other node, so it listens on every address.
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: moonshotai/Kimi-K2.6
      served_model_name: [kimi, moonshotai/Kimi-K2.6, "claude-*"]
      engine:
        data_parallel_size: 16
        enable_expert_parallel: true
        enable_prefill_hold: true  # a prefill stalls every rank, so they prefill together
        distributed_executor_backend: ray
        trust_remote_code: true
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

# Sets Ray Serve up for this server (docs/configuration.md). `kimi-serve run` does not need it.
controller_options:
  runtime_env:
    env_vars:
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: app.launch.environment.apply
      RAY_worker_niceness: "0"
