"""The first code that runs in a rank. Python is pointed at these files by path."""
