# Kimi K2.6 with KV offload and a draft model: one node of 8 H200 GPUs for each replica.
# The pod asks for 700Gi of memory plus the offload tier, so the node needs about 2 TB.
config: kimi-offload
modelVolume: {size: 700Gi}
verify: {gpu: H200}
