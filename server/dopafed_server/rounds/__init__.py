"""Getting private sums from hospitals that come and go."""
