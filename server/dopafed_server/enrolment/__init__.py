"""The server's folder, its certificate authority and who has joined."""
