"""Fine-tune DistilBERT: first a new head on the frozen backbone, then the whole model.

It needs `transformers`. Give your own CSV with the columns `text` and `label`, or it makes up reviews.
"""

import argparse
import csv
import itertools
from pathlib import Path

import torch
from torch.utils.data import DataLoader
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
(train_items, _), (val_items, _) = fitkit.split((items, [item["labels"] for item in items]), 0.25, groups=groups)
pad = DataCollatorWithPadding(tokenizer)
train = DataLoader(train_items, batch_size=16, shuffle=True, collate_fn=pad)
val = DataLoader(val_items, batch_size=64, collate_fn=pad)

torch.manual_seed(0)
net = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(classes))
model = fitkit.Model(net).compile("adamw", lr=1e-3, no_decay=("bias", "norm"), metrics=["accuracy"])

net.base_model.requires_grad_(False)
head_only = model.fit(train, val, epochs=2)

net.base_model.requires_grad_(True)
model.set(lr=3e-5)
whole = model.fit(train, val, epochs=10, callbacks=[fitkit.EarlyStopping(patience=2, min_delta=0.01)])

(head_only + whole).plot(path=options.out / "finetune.png")
print(f"Validation accuracy: {model.evaluate(val)['accuracy']:.1%}")
print(f"Plot: {options.out / 'finetune.png'}")
