"""A task's processor, from files that are held in memory."""

import json

from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.tasks import find_task


def processor_of(task, text=None, tokenizer="", **settings):
    """Each keyword is a JSON file's content, by its name."""
    files = {"config": {}, "generation_config": {}, "preprocessor_config": {}} | settings
    texts = {f"{name}.json": json.dumps(content) for name, content in files.items()} | {"tokenizer.json": tokenizer}
    return find_task(task).processor(find_task(task), ModelFiles(texts.__getitem__, text))
