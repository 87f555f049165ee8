"""What an operator asks of the nodes. No lock depends on any of it."""
