"""Reads a run directory, live or finished, and examines machines. Imports no framework."""
