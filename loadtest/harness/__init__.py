"""What the load tests and the end-to-end tests share."""
