"""The forwards of a contrastive loss share a budget.

python -m examples.with_sentence_transformers
"""

import tempfile

import datasets
import sentence_transformers as st
import torch
import transformers as hf
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import tracesplit
from examples import tiny


def encoder(folder: str) -> st.SentenceTransformer:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4}
    config = hf.BertConfig(vocab_size=tiny.WORDS, num_hidden_layers=4, **sizes)
    hf.BertModel(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return st.SentenceTransformer(folder, device="cpu")


def trainer(model: st.SentenceTransformer, folder: str) -> st.SentenceTransformerTrainer:
    columns = ("anchor", "positive", "negative")
    rows = datasets.Dataset.from_dict({n: tiny.sentences(64, i) for i, n in enumerate(columns)})
    settings = st.SentenceTransformerTrainingArguments(
        folder, max_steps=4, per_device_train_batch_size=16, logging_steps=1, use_cpu=True
    )
    return st.SentenceTransformerTrainer(
        model, settings, rows, loss=MultipleNegativesRankingLoss(model)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = tracesplit.compile(encoder(folder), budget=tracesplit.Budget("16MiB"), inplace=True)
        trainer(model, folder).train()
    print(tracesplit.last_split(model))
