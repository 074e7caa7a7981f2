"""What a layout needs and gives: GPU memory, KV cache and the time of a step."""
