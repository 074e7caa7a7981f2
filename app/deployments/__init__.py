"""The four Ray Serve deployments, and what joins them."""
