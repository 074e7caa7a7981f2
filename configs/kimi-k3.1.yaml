# Kimi K3.1 Pro on one node of 8 B300 GPUs.
# vLLM publishes this layout without the sharded cache. The prompt format is assumed to be K3's.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: moonshotai/Kimi-K3.1-Pro
      served_model_name: [kimi, moonshotai/Kimi-K3.1-Pro, "claude-*"]
      engine:
        tensor_parallel_size: 8
        decode_context_parallel_size: 8  # shards the KV cache, which each GPU would hold whole
        distributed_executor_backend: ray
        trust_remote_code: true
        gpu_memory_utilization: 0.92
        load_format: fastsafetensors
        kv_cache_dtype: fp8
        max_model_len: 1048576
        max_num_seqs: 256
        max_num_batched_tokens: 16384
        prefix_match_unit: 128
        attention_backend: FLASHINFER_MLA_SPARSE  # unlike K3's, its attention is sparse
    deployments:
      - name: Ingress
        autoscaling_config: {max_replicas: 8, target_ongoing_requests: 400, upscale_delay_s: 10}
      - name: Renderer
        autoscaling_config: {max_replicas: 8, target_ongoing_requests: 8, upscale_delay_s: 40}
      - name: Parser
        autoscaling_config: {max_replicas: 8, target_ongoing_requests: 600, upscale_delay_s: 10}
      - name: Engine
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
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
