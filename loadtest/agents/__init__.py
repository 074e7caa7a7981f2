"""What `locustfile.py`'s users send, and what they make of the replies."""
