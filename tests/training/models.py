"""Small transformers models with random weights, each with a batch that yields a loss."""

import torch
import transformers as hf

WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
VOCABULARY = 97


def _text():
    ids, mask = torch.randint(3, VOCABULARY, (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    mask[1, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([1, 0, 1])}


def bert(dropout):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **WIDTHS, **rates)), _text()


def gpt2(dropout):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 32}
    config = hf.GPT2Config(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes, **rates)
    return hf.GPT2LMHeadModel(config), _text()


def llama(dropout):
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=1, attention_dropout=dropout, **WIDTHS)
    return hf.LlamaForCausalLM(config), _text()


def t5(dropout):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=dropout, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config), _text()


def vit(dropout):
    config = hf.ViTConfig(image_size=16, patch_size=4, hidden_dropout_prob=dropout, **WIDTHS)
    return hf.ViTForImageClassification(config), _images()


def resnet(dropout):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hf.ResNetForImageClassification(config), _images()


MODELS = [bert, gpt2, llama, t5, vit, resnet]
