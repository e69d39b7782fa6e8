from dopafed_client.supernode import app

__all__ = ["app"]
