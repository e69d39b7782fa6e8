"""From label files, folders and archives to records."""
