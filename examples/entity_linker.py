"""Export a cross-encoder of your own in fp32, int8 and fp16.

python examples/entity_linker.py sentence-transformers/all-MiniLM-L6-v2 out
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import onnxpress


class EntityLinker(torch.nn.Module):
    """Scores whether a mention in one text is the entity that a second text describes."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder)
        width = self.encoder.config.hidden_size
        self.head = torch.nn.Sequential(torch.nn.Linear(2 * width, width), torch.nn.GELU(), torch.nn.Linear(width, 2))

    def forward(self, input_ids, attention_mask, mention_idx, entity_idx, query_id):
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        rows = torch.arange(hidden.shape[0])
        return self.head(torch.cat([hidden[rows, mention_idx], hidden[rows, entity_idx]], dim=-1))


def encode(tokenizer, text, mention, entity):
    tokens = tokenizer(text, entity, truncation=True, return_tensors="pt")
    return {
        "input_ids": tokens["input_ids"].int(),
        "attention_mask": tokens["attention_mask"].int(),
        "mention_idx": torch.tensor([tokens.char_to_token(text.index(mention))]),
        "entity_idx": torch.tensor([tokens.char_to_token(0, sequence_index=1)]),
        "query_id": torch.tensor([0]),
    }


def main(encoder, output):
    torch.manual_seed(0)
    linker, tokenizer = EntityLinker(encoder), AutoTokenizer.from_pretrained(encoder)  # load your own weights here
    # Real inputs calibrate int8 and judge every file. Give a few hundred of your own.
    texts = ["We flew to {} in May.", "{} won again.", "I read about {}.", "Who is {}?"]
    entities = ["Paris, a city", "Jordan, a river", "Mercury, a planet", "Java, an island"]
    names = [entity.split(",")[0] for entity in entities]
    feeds = [encode(tokenizer, text.format(n), n, entity) for text in texts for n in names for entity in entities]

    result = onnxpress.build(
        linker, output, example_inputs=feeds[0], output_names=["logits"], precision=["fp32", "int8", "fp16"], data=feeds
    )
    for file in result.files:
        print(f"{file.path}: {file.size / 1e6:.1f} MB, {file.fidelity.db:.0f} dB")
    print(*result.notes, sep="\n")
    print(onnxpress.load(output, precision="int8")(feeds[0])[0].outputs)
    return result


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]).passed else 1)
