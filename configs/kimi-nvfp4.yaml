# Kimi K2.6 with NVFP4 weights on 4 B200 or B300 GPUs. A node of 8 holds two Engine replicas.
# InferenceX has published this combination, with a draft model and KV offload besides.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: nvidia/Kimi-K2.6-NVFP4
      served_model_name: [kimi, nvidia/Kimi-K2.6-NVFP4, "claude-*"]
      engine:
        tensor_parallel_size: 4
        decode_context_parallel_size: 4  # shards the KV cache, which each GPU would hold whole
        dcp_comm_backend: a2a
        distributed_executor_backend: ray
        trust_remote_code: true
        max_model_len: 262144
        max_num_seqs: 256
        mm_encoder_tp_mode: data
        max_num_batched_tokens: 16384
        kv_cache_dtype: fp8
        block_size: 64
        attention_backend: TOKENSPEED_MLA
        attention_config: {mla_prefill_backend: TOKENSPEED_MLA}
        compilation_config: {pass_config: {fuse_allreduce_rms: false}}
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
