"""Both sides of the prefill/decode split."""
