# Kimi K2.6 with expert parallelism: two nodes of 8 H200 GPUs for each gang of 16 replicas.
# Every layer sends tokens between the nodes, so turn on gpu.rdma.
config: kimi-gang
modelVolume: {size: 700Gi}
verify: {gpu: H200}
