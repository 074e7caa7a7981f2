"""Load tests and benchmarks. Each module and package here is a program, but for three packages:
`agents` belongs to `locustfile.py`, and `harness` and `inputs` are shared."""
