"""What a node keeps on its disk.

`folder` says where each thing lies, and checks it when it is read. `key_files` has the two keys that last for life,
`credentials` the certificate with which the node dials the server, and `pool` the public images that the server has
sent. The `register` has the excluded patients, and `purge` removes what was kept of them and of closed studies.
"""
