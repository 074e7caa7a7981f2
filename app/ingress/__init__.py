"""The Ingress stage: it serves HTTP, and composes the other three stages."""
