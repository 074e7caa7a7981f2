# Kimi K2 Instruct on two nodes of 8 H200 GPUs each. vLLM's recipes publish this layout.
# HAProxy must reach replicas on the other node, so it listens on every address.
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    runtime_env:
      env_vars:
        VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: "1800"  # a long prefill crosses both nodes in one step
    args:
      model: moonshotai/Kimi-K2-Instruct-0905
      served_model_name: [kimi, moonshotai/Kimi-K2-Instruct-0905, "claude-*"]
      stall_timeout_s: 1830
      engine:
        tensor_parallel_size: 8
        decode_context_parallel_size: 8  # shards the KV cache, which each GPU would hold whole
        pipeline_parallel_size: 2
        distributed_executor_backend: ray
        trust_remote_code: true
        kv_cache_dtype: fp8
        max_model_len: 262144
        max_num_seqs: 256
        max_num_batched_tokens: 8192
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
