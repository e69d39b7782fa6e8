from dopafed_server.superlink import app

__all__ = ["app"]
