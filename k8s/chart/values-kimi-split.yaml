# Kimi K2.6 with a prefill/decode split: one node of 8 H200 GPUs for each Engine and each Prefill.
# A long prompt's KV cache is gigabytes, so turn on gpu.rdma.
config: kimi-split
modelVolume: {size: 700Gi}
verify: {gpu: H200}
