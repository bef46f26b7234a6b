"""Fine-tune DistilGPT-2 on padded text, with gradient accumulation, and measure its perplexity.

It needs `transformers`. Give your own text file with one example on each line, or it learns from the paragraphs of
the language reference that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import fitkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="text file with one example on each line")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plot")
options = parser.parse_args()


def paragraphs_about_python(count: int = 200) -> list[str]:
    """Some topics repeat others, so each paragraph is kept once, lest validation hold one that training saw."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return list(dict.fromkeys(each for each in paragraphs if len(each) > 80 and each.endswith(".")))[:count]


lines = options.data.read_text("utf-8").splitlines() if options.data else paragraphs_about_python()
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
rows = [tokenizer(line, truncation=True, max_length=64) for line in lines if line.strip()]
train, val = fitkit.split(rows, 0.2)

# The collator pads each batch, and copies the tokens into "labels" with -100 for the padding.
batching = {"batch_size": 4, "collate_fn": DataCollatorForLanguageModeling(tokenizer, mlm=False)}

torch.manual_seed(0)
net = AutoModelForCausalLM.from_pretrained(options.model)
model = fitkit.Model(net).compile("adamw", lr=options.lr, accumulate=4, metrics=["perplexity", "accuracy"])

before = model.evaluate(val, **batching)["perplexity"]
history = model.fit(train, val, epochs=3, callbacks=[fitkit.EarlyStopping(patience=1)], **batching)
after = model.evaluate(val, **batching)["perplexity"]

history.plot(path=options.out / "language_model.png")
print(f"Validation perplexity: {before:.1f} before, {after:.1f} after")
print(f"Plot: {options.out / 'language_model.png'}")
