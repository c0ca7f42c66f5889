"""Opens a model in this process, in a child, on a device or in a vendor's program."""
