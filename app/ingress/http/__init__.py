"""The HTTP side of the Ingress: routes, bodies and responses."""
