"""One vector for each patient, computed from that patient's records and the query alone."""
