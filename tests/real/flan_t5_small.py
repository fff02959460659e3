"""The published flan-t5-small weights, unedited, fine-tuned under fp16 autocast: the loss is NaN at once.

Measured in fp32 with dropout off, where N is encoder.block.N.layer.1.DenseReluDense.wo: 6 reaches 201,598 and 7 also
overflows; 2 reaches 65,053, just inside fp16. So keeping {6, 7} in fp32 looks like a fix, yet with dropout on it
overflowed on 6 of 8 seeds, and {2, 6, 7} on none. Under model.half() the model's own clamp hides the overflow: the loss
is finite and the logits are off by up to 16.5.
"""

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

NAME = "google/flan-t5-small"
WO = "encoder.block.{}.layer.1.DenseReluDense.wo"
PAIRS = {
    "translate English to German: The house is wonderful.": "Das Haus ist wunderbar.",
    "summarize: The cat sat on the mat all day.": "A cat sat.",
    "Answer the question: What is the capital of France?": "Paris",
}

STEPS = 8
EXPECT = dict(cause="overflow", phase="forward", module=(WO.format(2), WO.format(6)), op="mm|linear", fp32_fixes=True)


def loss_fn(model, batch):
    return model(**batch, use_cache=False).loss


def build():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = T5ForConditionalGeneration.from_pretrained(NAME, dtype=torch.float32).train()
    labels = tokenizer(list(PAIRS.values()), return_tensors="pt", padding=True).input_ids
    batch = dict(
        tokenizer(list(PAIRS), return_tensors="pt", padding=True), labels=labels.masked_fill(labels == 0, -100)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return dict(
        model=model, batches=[batch], loss_fn=loss_fn, optimizer=optimizer, precision="fp16-mixed", init_scale=1024.0
    )
