# Kimi K2 Instruct: two nodes of 8 H200 GPUs for each replica. Turn on gpu.rdma if you can.
config: kimi-k2-instruct
modelVolume: {size: 1200Gi}
# A long prefill crosses both nodes within one step.
args: {stall_timeout_s: 1830}
gpu:
  env: {VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: "1800"}
