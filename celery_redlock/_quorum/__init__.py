"""The protocols: what to ask the nodes, and how to count their answers."""
