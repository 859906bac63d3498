"""Embeds sentences with a pretrained MiniLM through fuser, and compares with eager.

    pip install transformers
    python docs/examples/minilm.py

The first run downloads the model (90 MB). Without a GPU it runs on the CPU, or with FUSER_TARGET=sim in the
simulator.
"""

from collections import Counter

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import fuser

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sleeps on the warm windowsill.",
    "A kitten is napping in the sun.",
    "Fusing kernels saves a trip through memory for every intermediate result of the computation.",
    "Interest rates rose again.",
]

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModel.from_pretrained(NAME).eval().to(device)
batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt").to(device)


def embed(**inputs):
    """The mean over each sentence's tokens, scaled to unit length."""
    mask = inputs["attention_mask"].unsqueeze(-1)
    return F.normalize((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1), dim=1)


with torch.no_grad(), fuser.profile() as seen:
    fused = torch.compile(embed, backend="fuser")(**batch)
    error = (fused - embed(**batch)).abs().max().item()

print(f"Similarity to {SENTENCES[0]!r}")
for sentence, similarity in zip(SENTENCES[1:], fused[1:] @ fused[0]):
    print(f"  {similarity:5.2f}  {sentence}")
print(f"largest error against eager: {error:.1e}")
print(f"generated launches: {len(seen.launches)}, of {len({k.name for k in seen.launches})} kernels")
print(f"library calls: {dict(Counter(seen.library_calls))}")
print(f"fallbacks: {[f'{fallback.op}: {fallback.reason}' for fallback in seen.fallbacks] or 'none'}")
assert error < 1e-4
