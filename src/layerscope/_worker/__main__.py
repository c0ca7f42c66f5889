from importlib import import_module

from .server import serve

serve(lambda: import_module(".worker", __package__).Worker())
