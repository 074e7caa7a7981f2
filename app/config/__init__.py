"""The `args` of a Serve config, and the shipped configs."""
