import pytest

import layerscope
from tests import generators
from tests.optimizer.conftest import child, clock, optimize  # noqa: F401 (fixtures)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Exports a model of `tests.generators` once. Gives the module, the file and the report."""
    made = {}

    def export(name):
        if name not in made:
            model, path = getattr(generators, name)(), tmp_path_factory.mktemp(name) / "lm.onnx"
            made[name] = model, path, layerscope.export(model, runtime="onnxruntime", output=path)
        return made[name]

    return export
