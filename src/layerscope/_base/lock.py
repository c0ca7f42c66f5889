"""The lock that lets several threads use layerscope at once."""

import threading

model_lock = threading.RLock()
"""Held while a user's model is built or run. That changes the model and the framework's global
settings for a while, and another thread must not take those changes for the original state."""
