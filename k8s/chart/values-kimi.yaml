# Kimi K2.6: one node of 8 H200 GPUs for each replica.
config: kimi
modelVolume: {size: 700Gi}
verify: {gpu: H200}
