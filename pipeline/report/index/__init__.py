"""Every version under an output root, with its trends: the index page, and `list`."""
