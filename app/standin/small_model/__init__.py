"""A small real model on the CPU, in Kimi's place."""
