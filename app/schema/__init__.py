"""JSON Schema: normalization, validation and coercion. Nothing here is specific to Kimi."""
