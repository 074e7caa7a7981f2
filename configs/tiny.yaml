# NOT Kimi: K2.6's architecture with tiny random weights, on vLLM's GPU worker but with no GPU.
# It has the features of kimi.yaml and kimi-offload.yaml. docs/reference-suite.md says what is real.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: kimi
    import_path: app.main:build
    args:
      model: moonshotai/Kimi-K2.6  # only its vocabulary is read, unless `tokenizer` is set
      served_model_name: [kimi, moonshotai/Kimi-K2.6, "claude-*"]
      family: k2.6
      worker: tiny
      engine:
        tensor_parallel_size: 2
        decode_context_parallel_size: 2
        distributed_executor_backend: ray
        async_scheduling: true
        max_model_len: 4096
        num_gpu_blocks_override: 160  # 5,120 tokens, so that the host tier soon has work
        max_num_seqs: 8
        max_num_batched_tokens: 256
        mm_encoder_tp_mode: data
        kv_offloading_size: 0.125  # GiB, over all ranks
        attention_backend: FLASH_ATTN_MLA
        speculative_config:
          method: eagle3  # the draft is made with the checkpoint
          num_speculative_tokens: 3
          num_speculative_tokens_per_batch_size: [[1, 2, 3], [3, 8, 1]]
    deployments:
      - {name: Engine, num_replicas: 1}

# Sets Ray Serve up for this server (docs/configuration.md). `kimi-serve run` does not need it.
controller_options:
  runtime_env:
    env_vars:
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: app.launch.environment.apply
      RAY_worker_niceness: "0"
