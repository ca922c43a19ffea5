import pytest
from tiny_models import save_bert

from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.module_arguments import as_module

OPTIONS = ("init", "weights", "tokenizer", "preprocessor", "example_inputs", "dynamic_axes", "output_names")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def opened():
    """A module as a source. Nothing is exported, so this is quick."""

    def open_module(model, example_inputs=None, **options):
        options["example_inputs"] = example_inputs
        name, module = as_module(model, *(options.pop(option, None) for option in OPTIONS))
        return open_source(SourceOptions(name, module=module, **options))

    return open_module


@pytest.fixture
def wrap():
    """A module with some layers, whose forward is `function` with the module as its first argument."""
    import torch

    def make(function, **layers):
        torch.manual_seed(0)
        module = type("Net", (torch.nn.Module,), {"forward": function})()
        for name, layer in {"table": torch.nn.Embedding(50, 8), "linear": torch.nn.Linear(8, 8), **layers}.items():
            setattr(module, name, layer)
        return module

    return make
