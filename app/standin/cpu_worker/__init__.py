"""What the small model and the replay worker share, on the inside of vLLM's worker interface."""
