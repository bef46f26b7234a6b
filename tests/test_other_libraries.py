"""Tiny models of transformers, peft and torch_geometric, against the loops that their own manuals show."""

import copy
import warnings

import datasets
import peft
import pytest
import torch
import transformers
from support import assert_same_weights, fit, model
from torch import nn
from torch.nn import functional as F

import fitkit

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it uses torch.jit.script, which torch has deprecated
    import torch_geometric as geometric

VOCABULARY = 13


def gpt2():
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, n_positions=16, **rates)
    return transformers.GPT2LMHeadModel(config)


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def bart_decoder():
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "dropout": 0.0}
    return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=VOCABULARY, **sizes))


def tagger():
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "dropout": 0.0, "attention_dropout": 0.0}
    config = transformers.DistilBertConfig(vocab_size=VOCABULARY, num_labels=VOCABULARY, **sizes)
    return transformers.DistilBertForTokenClassification(config)


def lora(task_type="CAUSAL_LM"):
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type=task_type))


def lora_without_a_task():
    return lora(None)


CAUSAL = (gpt2, llama, lora, lora_without_a_task)
ROWS = [
    {"input_ids": [(row + step) % 12 + 1 for step in range(length)]} for row, length in enumerate([2, 7, 13, 4, 3, 9])
]


def pad(rows, ignored=-100):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, ignored)}


def pad_as_pair(rows):
    batch = pad(rows)
    labels = batch.pop("labels")
    return batch, labels


@pytest.mark.parametrize(
    ("collate_fn", "options"),
    [(pad, {}), (pad_as_pair, {}), (lambda rows: pad(rows, 0), {"ignore_index": 0})],
    ids=["dict", "pair", "own padding"],
)
@pytest.mark.parametrize("loss", [None, "cross_entropy"])
@pytest.mark.parametrize("build", [*CAUSAL, t5, bart_decoder, tagger])
def test_padded_text_gives_the_models_own_loss_and_gradient(build, loss, collate_fn, options):
    net, whole = build(), pad(ROWS)
    fitted = model(copy.deepcopy(net), "sgd", loss, lr=0.1, accumulate=6, metrics=["accuracy", "perplexity"], **options)
    data = datasets.Dataset.from_list(ROWS)
    found = fit(fitted, data, batch_size=2, collate_fn=collate_fn).row(1)

    result = net(**whole)
    result.loss.backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    guesses, labels = result.logits.argmax(2), whole["labels"]
    guesses, labels = (guesses[:, :-1], labels[:, 1:]) if build in CAUSAL else (guesses, labels)
    accuracy = (guesses == labels)[labels >= 0].float().mean().item()
    expected = {"loss": result.loss.item(), "accuracy": accuracy, "perplexity": result.loss.exp().item()}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert_same_weights(fitted, net)
    classes = fitted.predict_classes(data, collate_fn=collate_fn)
    assert torch.equal(classes, net(**whole).logits.argmax(2))


def shifting(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def test_a_language_model_that_is_always_right_scores_one_by_any_metric():
    metrics = {
        "accuracy": "accuracy",
        "naive": lambda logits, labels: (logits.argmax(-1) == labels).float().mean(),
        "shifting": lambda logits, y: (logits[:, :-1].argmax(2) == y[:, 1:]).sum() / (y[:, 1:] >= 0).sum(),
    }
    fitted = model(gpt2(), lr=0.02, metrics=metrics)
    fit(fitted, ROWS, epochs=60, collate_fn=pad)
    for rows in (ROWS, ROWS[1:2]):
        assert list(fitted.evaluate(rows, batch_size=1, collate_fn=pad).values())[1:] == [1, 1, 1]


def test_a_loss_that_shifts_the_labels_itself_is_left_to_do_so():
    net = gpt2()
    fitted, own = (model(copy.deepcopy(net), "sgd", loss, lr=0.1, accumulate=6) for loss in (shifting, None))
    for each in (fitted, own):
        fit(each, ROWS, batch_size=1, collate_fn=pad)
    assert_same_weights(fitted, own)


def test_labels_that_are_shifted_already_are_refused_until_declared():
    net, ids = gpt2(), torch.tensor(ROWS[2]["input_ids"])[None]
    data = ids[:, :-1], ids[:, 1:]
    with pytest.raises(ValueError, match="shift_labels=False"):
        fit(model(net), data)
    expected = net(ids, labels=ids).loss.item()
    assert model(net, shift_labels=False).evaluate(data)["loss"] == pytest.approx(expected)


def test_a_module_that_only_holds_a_language_model_shifts_nothing():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = gpt2(), nn.Linear(VOCABULARY, 3)

        def forward(self, ids):
            return self.head(self.body(ids).logits)

    net, ids = Tagger(), torch.randint(VOCABULARY, (4, 6))
    assert model(net).evaluate((ids, ids % 3))["loss"] == pytest.approx(F.cross_entropy(net(ids).mT, ids % 3).item())


class Unwrapping(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.inner, self.read = llama(), read

    def forward(self, input_ids, attention_mask, labels=None):
        return self.read(self.inner(input_ids, attention_mask, labels=labels))


@pytest.mark.parametrize(
    ("read", "loss"),
    [
        (lambda result: result.logits, "cross_entropy"),
        (lambda result: {"loss": result.loss, "logits": result.logits}, None),
        (lambda result: result, lambda result, labels: shifting(result.logits, labels)),
    ],
)
def test_a_module_around_a_language_model_is_shifted_where_the_labels_are_its_tokens(read, loss):
    net = Unwrapping(read)
    own = net.inner(**pad(ROWS)).loss
    found = model(net, loss=loss, metrics=["perplexity"], outputs="logits").evaluate(ROWS, batch_size=2, collate_fn=pad)
    assert found == pytest.approx({"loss": own.item(), "perplexity": own.exp().item()}, rel=1e-5)


def test_a_language_model_with_a_new_head_shifts_nothing():
    net, ids = llama(), torch.randint(3, VOCABULARY, (4, 6))
    net.lm_head = nn.Linear(8, 3)
    expected = F.cross_entropy(net(ids).logits.mT, ids % 3).item()
    assert model(net).evaluate((ids, ids % 3))["loss"] == pytest.approx(expected)


def test_predictions_work_out_no_loss():
    net, ids = tagger(), torch.randint(VOCABULARY, (4, 6))
    unlabelled = {"input_ids": ids, "labels": torch.full_like(ids, -1)}
    assert torch.equal(fitkit.Model(net, "cpu").predict_classes(unlabelled), net(ids).logits.argmax(2))
    net.config.num_labels = 2
    net = transformers.DistilBertForQuestionAnswering(net.config)
    found = fitkit.Model(net, "cpu").predict(
        {"input_ids": ids, "start_positions": ids[:, 0], "end_positions": ids[:, 1]}
    )
    assert list(found) == ["start_logits", "end_logits"]


def test_text_is_kept_from_hugging_faces_collators():
    letters = transformers.BertTokenizer(vocab={token: place for place, token in enumerate(["[PAD]", "[UNK]"])})
    rows = [row | {"text": "unused", "labels": row["input_ids"]} for row in ROWS]
    fitted, collator = model(tagger(), loss=None), transformers.DataCollatorForTokenClassification(letters)
    assert fitted.evaluate(rows, collate_fn=collator) == pytest.approx(fitted.evaluate(ROWS, collate_fn=pad))


def test_a_segmentation_models_own_void_label_is_not_counted():
    sizes = {"hidden_sizes": [4], "depths": [1], "sr_ratios": [1], "num_attention_heads": [1], "decoder_hidden_size": 4}
    config = transformers.SegformerConfig(num_encoder_blocks=1, num_labels=3, **sizes)
    net, masks = transformers.SegformerForSemanticSegmentation(config).eval(), torch.randint(3, (2, 8, 8))
    nn.init.normal_(net.decode_head.classifier.bias)
    masks[0], masks[0, 0, 0] = 255, 0
    data = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": masks}
    assert model(net, loss=None).evaluate(data, batch_size=1)["loss"] == pytest.approx(net(**data).loss.item())


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = geometric.nn.GCNConv(3, 8), nn.Linear(8, 2)

    def forward(self, x, edge_index=None, batch=None):
        if edge_index is None:
            x, edge_index, batch = x.x, x.edge_index, x.batch
        return self.head(geometric.nn.global_mean_pool(self.convolution(x, edge_index).relu(), batch))


def graphs(labelled=True):
    torch.manual_seed(2)
    sizes = [3, 9, 4, 6, 2, 8, 5]
    labels = [{"y": torch.tensor([n % 2])} if labelled else {} for n in sizes]
    return [
        geometric.data.Data(torch.randn(n, 3), torch.randint(n, (2, 2 * n)), **label)
        for n, label in zip(sizes, labels, strict=True)
    ]


class OnGraphs(fitkit.Model):
    def compute_loss(self, batch):
        return F.cross_entropy(self.module(batch.x), batch.x.y)


@pytest.mark.parametrize(
    "build",
    [
        lambda net: model(net, "sgd", lr=0.1, prepare=lambda graph: (graph, graph.y)),
        lambda net: model(net, "sgd", lr=0.1, prepare=lambda g: ((g.x, g.edge_index, g.batch), g.y)),
        lambda net: OnGraphs(net, "cpu").compile("sgd", lr=0.1),
    ],
)
def test_graphs_give_true_means_and_one_prediction_each(build):
    net, loader = GraphClassifier(), geometric.loader.DataLoader(graphs(), 3)
    fitted, optimizer = build(copy.deepcopy(net)), torch.optim.SGD(net.parameters(), 0.1)
    history = fit(fitted, loader, loader, 2)
    for graph in [*loader, *loader]:
        optimizer.zero_grad()
        F.cross_entropy(net(graph), graph.y).backward()
        optimizer.step()
    whole = geometric.data.Batch.from_data_list(graphs())
    assert_same_weights(fitted, net)
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(net(whole), whole.y).item())
    for data in (graphs(), graphs(labelled=False)):
        torch.testing.assert_close(fitted.predict(geometric.loader.DataLoader(data, 3)), net(whole))
    joined = geometric.data.Batch.from_data_list
    assert len(fit(fitted, graphs(), 0.3, collate_fn=joined)["val_loss"]) == 1
