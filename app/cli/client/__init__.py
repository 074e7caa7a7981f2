"""A client of the server's HTTP APIs, for the commands and the load tests."""
