"""The lifecycle graph, and the wrapper that finalizes a run when the host interrupts the graph."""
