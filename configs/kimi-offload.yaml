# Kimi K2.6 on one node of 8 H200 GPUs, with a KV cache in host memory and a draft model.
# The node needs 1,000 GiB of free shared memory (/dev/shm).
# Each of these settings has been published for Kimi. Their combination has not.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: moonshotai/Kimi-K2.6
      served_model_name: [kimi, moonshotai/Kimi-K2.6, "claude-*"]
      keep_reasoning: true  # prompts get longer, but a new user message keeps them cached
      engine:
        tensor_parallel_size: 8
        decode_context_parallel_size: 8  # shards the KV cache, which each GPU would hold whole
        distributed_executor_backend: ray
        trust_remote_code: true
        max_model_len: 262144
        max_num_seqs: 256
        max_num_batched_tokens: 16384  # a long prompt then stalls the other streams less in all
        mm_encoder_tp_mode: data
        kv_offloading_size: 1000  # GiB, over all ranks
        release_weight_page_cache: true  # the checkpoint's pages would crowd host memory
        attention_backend: FLASH_ATTN_MLA  # verifies drafts on a sharded cache, but has no fp8
        speculative_config:
          method: eagle3
          model: lightseekorg/kimi-k2.6-eagle3.1-mla
          num_speculative_tokens: 3
          # A large batch keeps the GPUs busy, and there rejected drafts cost more than they gain.
          num_speculative_tokens_per_batch_size: [[1, 12, 3], [13, 256, 2]]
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
