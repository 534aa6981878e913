"""Chat models: the HTTP client for endpoints, the JSON action protocol, and the local model."""
