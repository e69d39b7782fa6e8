"""Who a hospital is: its keys, and the invitation that enrols them."""
