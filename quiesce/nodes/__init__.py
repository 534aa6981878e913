"""The nodes of the lifecycle graph, and their helper modules."""
