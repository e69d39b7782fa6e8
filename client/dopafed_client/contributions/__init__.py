"""One vector for each patient or teacher, computed from its own records and from what is public."""
