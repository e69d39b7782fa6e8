"""A Flower Grid over one mutual-TLS gRPC stream for each hospital."""
