# Kimi K3: one node of 8 B300 GPUs for each replica.
config: kimi-k3
modelVolume: {size: 1800Gi}
verify: {gpu: B300}
