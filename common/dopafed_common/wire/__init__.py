"""What passes between the server and a hospital.

`messages` lists the requests and the refusals. `flower` packs them as Flower messages, and `frames` cuts those into
pieces for one gRPC stream.
"""
