"""Build a classifier and a tagger from .pt state dicts, and time each beside PyTorch.

    python examples/document_models.py sentence-transformers/all-MiniLM-L6-v2 out

For the classifier, that comes to these commands:

    INIT='{"encoder": "sentence-transformers/all-MiniLM-L6-v2", "num_labels": 4}'
    MODULE=(--init "$INIT" --weights out/text-classification.pt --tokenizer sentence-transformers/all-MiniLM-L6-v2)
    onnxpress build examples/document_models.py:DocumentClassifier "${MODULE[@]}" \
        --task text-classification --labels invoice,contract,letter,report -o out/text-classification
    onnxpress bench examples/document_models.py:DocumentClassifier out/text-classification "${MODULE[@]}"
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel

import onnxpress

KINDS = ["invoice", "contract", "letter", "report"]
FIELDS = ["NAME", "ORG", "DATE", "AMOUNT", "ADDRESS", "PHONE", "EMAIL", "ID"]
TAGS = ["O", *(f"{mark}-{field}" for field in FIELDS for mark in "BI")]


class DocumentTagger(torch.nn.Module):
    def __init__(self, encoder, num_labels):
        super().__init__()
        self.encoder = AutoModel.from_config(AutoConfig.from_pretrained(encoder))
        self.dropout = torch.nn.Dropout(0.1)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, num_labels)

    def forward(self, input_ids, attention_mask):
        return self.head(self.dropout(self.encoder(input_ids, attention_mask).last_hidden_state))


class DocumentClassifier(DocumentTagger):
    def forward(self, input_ids, attention_mask):
        return self.head(self.dropout(self.encoder(input_ids, attention_mask).last_hidden_state[:, 0]))


def save_untrained(model, encoder, path):
    """In place of your training: the pretrained encoder under a random head."""
    model.encoder.load_state_dict(AutoModel.from_pretrained(encoder).state_dict())
    torch.save(model.state_dict(), path)


def main(encoder, folder, tasks=("text-classification", "token-classification")):
    Path(folder).mkdir(exist_ok=True)
    for task in tasks:
        kind, labels = (DocumentClassifier, KINDS) if task == "text-classification" else (DocumentTagger, TAGS)
        init, weights = {"encoder": str(encoder), "num_labels": len(labels)}, Path(folder) / f"{task}.pt"
        torch.manual_seed(0)
        save_untrained(kind(**init), encoder, weights)

        name, module = f"{__file__}:{kind.__name__}", {"init": init, "weights": weights, "tokenizer": encoder}
        result = onnxpress.build(name, Path(folder) / task, task=task, labels=labels, **module)
        print(f"{result.bundle}: {'passed' if result.passed else 'fell short'} at {result.files[0].fidelity.db:.0f} dB")
        for timing in onnxpress.bench([name, result.bundle], batch_sizes=[8], lengths=[32], **module).timings:
            print(f"  {timing.model}: {timing.median_ms:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
