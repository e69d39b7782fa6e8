"""`data check`. `verdict` finds every problem in one pass, and `report` gives it as words, JSON or a contact sheet."""
