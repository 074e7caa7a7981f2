# Kimi K2.6 on one node of 8 H200 GPUs.
# vLLM's recipes publish this layout for K2 Thinking, which has the same language model, and
# K2.6's recipe has KV offload.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: moonshotai/Kimi-K2.6
      served_model_name: [kimi, moonshotai/Kimi-K2.6, "claude-*"]
      keep_reasoning: true  # prompts get longer, but a new user message keeps them cached
      host_cache: true  # a KV cache in the memory that the node can spare
      engine:
        tensor_parallel_size: 8
        decode_context_parallel_size: 8  # shards the KV cache, which each GPU would hold whole
        distributed_executor_backend: ray
        trust_remote_code: true
        max_model_len: 262144
        max_num_seqs: 256
        mm_encoder_tp_mode: data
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
