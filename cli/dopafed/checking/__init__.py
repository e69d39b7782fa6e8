"""`data check`.

`verdict` finds every problem in one pass, and `remarks` adds what is only worth knowing. `report` prints them, and
`sheet` draws a sample of the images.
"""
