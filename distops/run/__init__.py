"""The Run, which joins the other parts."""
