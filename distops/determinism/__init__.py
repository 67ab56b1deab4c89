"""Seeds and sample order."""
