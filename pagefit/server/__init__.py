"""HTTP: one adapter per protocol, all onto one request type and one event stream."""
