"""The server's logic below HTTP: admission, scheduling, event streams, maintenance and metrics."""
