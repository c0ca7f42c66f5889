"""Times small networks on a device, from which `characterize` fits a profile."""
