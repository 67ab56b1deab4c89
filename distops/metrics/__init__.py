"""Values, their reduction over ranks, norms, memory and model statistics."""
