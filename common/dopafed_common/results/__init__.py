"""What a finished study leaves with the server and with every hospital."""
