"""What the application needs of the Ray cluster under it."""
