"""The running node.

After `join`, `service` keeps a `connection` open to each server, which feeds its messages to the Flower `app`. The
`participant` answers them, and alone has the identity key. It hands a study's work to the `worker`, in a
`worker_process` that ends when the work does, and the worker goes through the boundary for anything that depends on
patients. `check` tries all that the node needs, `status` reports on it, and `troubles` tracks the faults that last.
"""
