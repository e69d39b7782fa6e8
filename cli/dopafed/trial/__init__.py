"""A deployment for trying out, with stand-ins for its people."""
