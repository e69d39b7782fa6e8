"""The running node.

After `join`, `service` keeps one stream open to the server and feeds its messages to the Flower `app`. The
`participant` answers them, and goes through the boundary for anything that depends on patients. `check` tries all that
the node needs, and `troubles` keeps a lasting fault from flooding the log.
"""
