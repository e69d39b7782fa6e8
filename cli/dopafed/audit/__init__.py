"""`audit`: attacks that put a floor under ε, for whoever will not take the accountant on trust."""
