from layerscope._measure.sweep.task import Child
from layerscope._worker.server import serve

serve(Child)
