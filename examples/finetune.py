"""Fine-tune DistilBERT: first a new head on the frozen backbone, then the whole model.

It needs `transformers`. Give your own CSV with the columns `text` and `label`, or it makes up reviews.
"""

import argparse
import csv
import itertools
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import fitkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="CSV file with the columns text and label")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name or a folder")
parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plot")
options = parser.parse_args()


def made_up_reviews() -> list[dict[str, str]]:
    """Each adjective is a group, so validation asks about words that training never saw."""
    words = {
        "good": "superb delightful wonderful brilliant charming excellent lovely splendid great fine",
        "bad": "awful dreadful boring terrible clumsy horrible dull tedious poor dismal",
    }
    things = ["The film", "Our dinner", "This book", "The service at the hotel", "Her new album", "The show"]
    return [
        {"text": f"{thing} was {'not ' * is_negated}{word}.", "group": word}
        | {"label": "positive" if (kind == "good") != is_negated else "negative"}
        for kind, thing, is_negated in itertools.product(words, things, (False, True))
        for word in words[kind].split()
    ]


rows = list(csv.DictReader(options.data.read_text("utf-8-sig").splitlines(True))) if options.data else made_up_reviews()
classes = sorted({row["label"] for row in rows})
tokenizer = AutoTokenizer.from_pretrained(options.model)
items = [{**tokenizer(row["text"], truncation=True), "labels": classes.index(row["label"])} for row in rows]
groups = None if options.data else [row["group"] for row in rows]
train, val = fitkit.split(items, 0.25, groups=groups)
batching = {"batch_size": 16, "collate_fn": DataCollatorWithPadding(tokenizer)}

torch.manual_seed(0)
net = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(classes))
model = fitkit.Model(net).freeze(net.base_model_prefix)
warm_up = fitkit.warmup_cosine(0.1)
model.compile("adamw", lr=1e-3, no_decay=("bias", "norm"), scheduler=warm_up, metrics=["accuracy"])
head_only = model.fit(train, val, epochs=2, **batching)

model.unfreeze().set(lr=5e-5)
whole = model.fit(train, val, epochs=4, callbacks=[fitkit.EarlyStopping(patience=2, min_delta=0.01)], **batching)

(head_only + whole).plot(path=options.out / "finetune.png")
print(f"Validation accuracy: {model.evaluate(val, **batching)['accuracy']:.1%}")
print(f"Plot: {options.out / 'finetune.png'}")
