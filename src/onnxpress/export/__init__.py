"""Turn a checkpoint, a PyTorch module or an ONNX file into a float ONNX graph and its processor files."""

import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# huggingface_hub reads that once, at import, which in the caller's program may have happened already.
if (_hub_settings := sys.modules.get("huggingface_hub.constants")) is not None:
    vars(_hub_settings)["HF_HUB_DISABLE_TELEMETRY"] = True
