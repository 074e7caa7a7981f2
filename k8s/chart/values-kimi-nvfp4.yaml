# Kimi K2.6 in NVFP4: 4 B200 or B300 GPUs for each replica, so two replicas share a node.
config: kimi-nvfp4
modelVolume: {size: 700Gi}
verify: {gpu: B200}
