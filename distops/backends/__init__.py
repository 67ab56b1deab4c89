"""One protocol for what distops needs from a framework, and its three implementations."""
