"""`kimi-serve verify`: tests of a live server, made through its public HTTP API."""
