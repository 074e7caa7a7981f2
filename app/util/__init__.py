"""Helpers that know nothing of Kimi."""
