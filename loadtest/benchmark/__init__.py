"""The front end's CPU cost, beside `vllm serve`'s."""
