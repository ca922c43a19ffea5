"""Models in: from the Hub, a folder or an ONNX file, to a float graph. The only user of torch and Transformers."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # huggingface_hub reads this once, at import
