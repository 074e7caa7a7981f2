# Kimi K3.1 Pro: one node of 8 B300 GPUs for each replica.
config: kimi-k3.1
modelVolume: {size: 1800Gi}
verify: {gpu: B300}
