"""Starts ranks, watches them and ends them. Imports no framework."""
