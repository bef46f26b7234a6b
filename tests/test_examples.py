import gzip
import hashlib
import re
import runpy
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import images
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support import ROOT

import fitkit


def run(name, capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, "--out", "plots", *arguments])
    variables = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert Path(f"plots/{name}.png").read_bytes().startswith(b"\x89PNG")
    return variables, capsys.readouterr().out


def accuracies(out):
    return [float(found) for found in re.findall(r"accuracy[^:\n]*: ([\d.]+)%", out)]


@pytest.fixture
def digits():
    """scikit-learn's small digits, enlarged and written as MNIST's four files."""
    X, y = load_digits(return_X_y=True)
    X = np.pad(np.kron(X.reshape(-1, 8, 8) * 15, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2)))
    Path("digits").mkdir()
    for file, array in zip(images.FILES, (X[:1200], y[:1200], X[1200:1500], y[1200:1500]), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        Path("digits", file).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))
    return "digits"


def test_wine(capsys, monkeypatch):
    variables, out = run("wine", capsys, monkeypatch)
    norms = [float(found) for found in re.findall(r"norm ([\d.]+)", out)]
    assert len(norms) == 10 and norms[0] < norms[4] and norms[9] < norms[4] - 0.1
    assert variables["history"].stop_reason == "early_stopping" and accuracies(out)[0] >= 94


def test_noise(capsys, monkeypatch):
    variables, out = run("noise", capsys, monkeypatch)
    nothing, *brakes = variables["report"].rows
    assert nothing["train_loss"] < 0.01 and nothing["val_loss"] > 1.8 and "early stopping alone: none" in out
    assert all(row["verdict"] == "better" and row["change_high"] - row["change"] > 0.1 for row in brakes)


def test_table(capsys, monkeypatch):
    variables, _ = run("table", capsys, monkeypatch)
    assert variables["result"].scores["auroc"].low > 0.8 and len(variables["report"].rows) == 4
    reopened = fitkit.CrossValidation.load("plots/table.pt", variables["build"])
    assert (reopened.predict_classes(variables["X"]) == variables["y"]).mean() > 0.79


def test_mnist(digits, capsys, monkeypatch):
    _, out = run("mnist", capsys, monkeypatch, "--data", digits, "--epochs", "12")
    assert len(accuracies(out)) == 3 and min(accuracies(out)) > 85


def test_fashion_mnist(digits, capsys, monkeypatch):
    assert accuracies(run("fashion_mnist", capsys, monkeypatch, "--data", digits)[1])[0] > 85


def test_gan(digits, capsys, monkeypatch):
    variables, _ = run("gan", capsys, monkeypatch, "--data", digits, "--epochs", "12")
    means = variables["samples"].mean(0), variables["digits"].flatten(1).mean(0)
    assert torch.corrcoef(torch.stack(means))[0, 1] > 0.7


def test_finetune(capsys, monkeypatch):
    """On a tiny random DistilBERT, so that nothing is downloaded."""
    from transformers import BertTokenizer, DistilBertConfig, DistilBertModel

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    Path("tiny").mkdir()
    Path("tiny/vocab.txt").write_text("\n".join(words))
    BertTokenizer.from_pretrained("tiny", model_input_names=["input_ids", "attention_mask"]).save_pretrained("tiny")
    DistilBertModel(
        DistilBertConfig(vocab_size=len(words), dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    ).save_pretrained("tiny")
    Path("reviews.csv").write_text("text,label\n" + "good film,up\nbad,down\n" * 30)
    variables, _ = run("finetune", capsys, monkeypatch, "--model", "tiny", "--data", "reviews.csv")
    before = DistilBertModel.from_pretrained("tiny").embeddings.word_embeddings.weight
    assert not before.equal(variables["net"].base_model.embeddings.word_embeddings.weight.cpu())
    assert variables["whole"].best_epoch


def test_language_model(capsys, monkeypatch):
    """On a tiny random GPT-2 that reads single letters."""
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    letters = {letter: place for place, letter in enumerate(["<|endoftext|>", *"abcdefgh"])}
    GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained("tiny")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(letters), **sizes)).save_pretrained("tiny")
    Path("lines.txt").write_text("\n".join("abcdefgh"[: 3 + line % 6] for line in range(200)))
    options = ["--model", "tiny", "--data", "lines.txt", "--lr", "0.02"]
    variables, out = run("language_model", capsys, monkeypatch, *options)
    assert variables["after"] < 3 < 8 < variables["before"] and "perplexity" in out


@pytest.fixture
def mirror(digits, monkeypatch, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / digits)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        checksums = [hashlib.md5(Path(digits, file).read_bytes()).hexdigest() for file in images.FILES]
        monkeypatch.setitem(images.SOURCES, "mnist", (f"http://127.0.0.1:{server.server_port}/", checksums))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_a_download_is_cached(mirror):
    (X, y), _ = images.load("mnist")
    assert X.shape == (1200, 1, 28, 28) and y[:3].tolist() == [0, 1, 2] and 0.9 < X.max() <= 1
    mirror.shutdown(), mirror.server_close()
    assert images.load("mnist")[0][0].equal(X)


def test_a_wrong_checksum_keeps_nothing(mirror):
    Path("digits", images.FILES[0]).write_bytes(b"other")
    with pytest.raises(SystemExit, match="checksum"):
        images.load("mnist")
    assert not list(Path("cache/fitkit/mnist").iterdir())


def test_without_a_network_it_says_what_to_do(mirror):
    mirror.shutdown(), mirror.server_close()
    with pytest.raises(SystemExit, match="--data DIR"):
        images.load("mnist")
