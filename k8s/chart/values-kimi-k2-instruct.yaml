# Kimi K2 Instruct: two nodes of 8 H200 GPUs for each replica. Turn on gpu.rdma if you can.
config: kimi-k2-instruct
modelVolume: {size: 1200Gi}
verify: {gpu: H200}
