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

# Sets Ray Serve up for this server (docs/configuration.md). `kimi-serve run` does not need it.
controller_options:
  runtime_env:
    env_vars:
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: app.launch.environment.apply
      RAY_worker_niceness: "0"
