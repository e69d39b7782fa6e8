"""What one cell means, whatever the other rows hold: a class or findings (`meanings`), a number (`numbers`), or the
value of an offered column (`details`), unless a spreadsheet has `mangled` it.
"""
