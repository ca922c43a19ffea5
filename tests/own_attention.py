"""The ways in which people write attention in their own modules. Each block maps (tokens, mask) to tokens."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, SIZE, VOCABULARY = 24, 4, 6, 20


class Multihead(nn.Module):
    def __init__(self, batch_first, need_weights):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first)
        self.need_weights = need_weights
        nn.init.normal_(self.attention.in_proj_bias, std=0.3)

    def forward(self, x, mask):
        tokens = x if self.attention.batch_first else x.transpose(0, 1)
        y, _ = self.attention(tokens, tokens, tokens, key_padding_mask=mask == 0, need_weights=self.need_weights)
        return x + (y if self.attention.batch_first else y.transpose(0, 1))


class Encoder(nn.Module):
    def __init__(self, batch_first, norm_first, layers=1):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, batch_first=batch_first, norm_first=norm_first)
        self.encoder, self.batch_first = nn.TransformerEncoder(layer, layers), batch_first

    def forward(self, x, mask):
        y = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=~mask.bool())
        return y if self.batch_first else y.transpose(0, 1)


class Written(nn.Module):
    """`attend` maps the three projections, joined as [batch, length, 3 * WIDTH], and the mask to tokens."""

    def __init__(self, attend):
        super().__init__()
        self.qkv, self.out, self.attend = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), attend

    def forward(self, x, mask):
        return x + self.out(self.attend(self.qkv(x), mask))


def by_head(qkv):
    return (part.unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for part in qkv.chunk(3, -1))


def joined(y):
    return y.transpose(1, 2).flatten(2)


def sdpa_with_flags(qkv, mask):
    q, k, v = qkv.reshape(*mask.shape, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind(0)
    return joined(F.scaled_dot_product_attention(q, k, v, attn_mask=mask.bool()[:, None, None, :]))


def sdpa_with_a_bias(qkv, mask):
    bias = (1.0 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
    return joined(F.scaled_dot_product_attention(*by_head(qkv), attn_mask=bias, scale=0.3))


def masked_fill(qkv, mask):
    q, k, v = (part.view(*mask.shape, HEADS, SIZE).transpose(1, 2) for part in qkv.split(WIDTH, dim=2))
    scores = (q @ k.transpose(-2, -1) / math.sqrt(SIZE)).masked_fill(mask[:, None, None, :] == 0, float("-inf"))
    return joined(scores.softmax(-1) @ v)


def fill_then_scale(qkv, mask):
    q, k, v = (part.reshape(*mask.shape, HEADS, SIZE) for part in qkv.chunk(3, -1))
    energy = torch.einsum("nqhd,nkhd->nhqk", q, k).masked_fill(mask[:, None, None, :] == 0, -1e20)
    return torch.einsum("nhql,nlhd->nqhd", torch.softmax(energy / WIDTH**0.5, dim=3), v).flatten(2)


def einsum_on_pairs(qkv, mask):
    q, k, v = by_head(qkv)
    scores = torch.einsum("b h i d, b h j d -> b h i j", q, k) * SIZE**-0.5
    pairs = mask.bool()[:, None, :, None] & mask.bool()[:, None, None, :]
    weights = scores.masked_fill(~pairs, -torch.finfo(scores.dtype).max).softmax(-1)
    return joined(torch.einsum("b h i j, b h j d -> b h i d", weights, v))


def keys_before_heads(qkv, mask):
    q, k, v = qkv.view(*mask.shape, HEADS, 3, SIZE).unbind(3)
    scores = torch.einsum("bihd,bjhd->bijh", q, k) * SIZE**-0.5
    weights = scores.masked_fill(mask[:, None, :, None] == 0, float("-inf")).softmax(2)
    return torch.einsum("bijh,bjhd->bihd", weights, v).flatten(2)


def additive(qkv, mask):
    parts = qkv.reshape(*mask.shape, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)
    scores = (parts[0] * SIZE**-0.5) @ parts[1].transpose(-2, -1) - 10000.0 * (1 - mask[:, None, None, :].float())
    return joined(F.dropout(scores.softmax(-1), 0.1, training=False) @ parts[2])


def heads_in_the_batch(qkv, mask):
    q, k, v = (part.flatten(0, 1) for part in by_head(qkv))
    scores = torch.bmm(q, k.transpose(1, 2)).unflatten(0, (-1, HEADS)) / SIZE**0.5
    weights = scores.masked_fill(mask[:, None, None, :] == 0, -1e9).flatten(0, 1).softmax(-1)
    return joined(torch.bmm(weights, v).unflatten(0, (-1, HEADS)))


def one_head(qkv, mask):
    q, k, v = qkv.chunk(3, -1)
    scores = torch.bmm(q, k.transpose(1, 2)) / WIDTH**0.5
    return torch.bmm(scores.masked_fill(mask.unsqueeze(1) == 0, -1e9).softmax(-1), v)


def zeroed_after(qkv, mask):
    q, k, v = by_head(qkv)
    hidden = mask[:, None, None, :] == 0
    weights = (q @ k.transpose(-2, -1)).masked_fill(hidden, -1e9).softmax(-1).masked_fill(hidden, 0.0)
    return joined(weights @ v)


class Stack(nn.Module):
    def __init__(self, blocks, pooled=False):
        super().__init__()
        self.embed, self.blocks, self.pooled = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(blocks), pooled
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, inputs):
        x = self.embed(inputs["input_ids"])
        for block in self.blocks:
            x = block(x, inputs["attention_mask"])
        return (self.head(x[:, 0] if self.pooled else x),)
