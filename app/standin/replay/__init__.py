"""The replay worker, which plays scripted Kimi tokens in the time that GPUs would take."""
