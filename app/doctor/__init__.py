"""Whether a machine can run an Engine. `kimi-serve doctor` and each Engine's start ask this."""
