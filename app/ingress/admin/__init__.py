"""What an operator sees and does: usage, sessions, status, and the console's files."""
