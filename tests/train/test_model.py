import dataclasses
import math

import numpy as np
import pytest
import torch

from viceroy.train.config import Shape
from viceroy.train.data import Samples
from viceroy.train.model import build_model
from viceroy.train.models.passes import build_optimizer, generate, next_token_loss
from viceroy.train.settings import make_config

SHAPE = Shape(dim=32, layers=2, heads=4, kv_heads=2, hidden_dim=48, rope_theta=100.0)
SAMPLES = np.random.default_rng(0).integers(0, 256, (3, 13))


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def textbook_logits(weights, tokens):
    """The architecture in NumPy, a head at a time, from weights under Hugging Face's names."""
    half, length = SHAPE.head_dim // 2, len(tokens)
    turns = np.exp(1j * np.outer(np.arange(length), SHAPE.rope_theta ** (-np.arange(half) / half)))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + SHAPE.norm_eps) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def turned(x):
        return (x[:, :half] + 1j * x[:, half:]) * turns

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{n}" for n in range(SHAPE.layers)):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{n}_proj").reshape(length, -1, 2 * half) for n in "qkv")
        heads = []
        for head in range(SHAPE.heads):
            group = head * SHAPE.kv_heads // SHAPE.heads
            scores = (turned(q[:, head]) @ turned(k[:, group]).conj().T).real / math.sqrt(2 * half)
            odds = np.tril(np.exp(scores))
            heads.append(odds / odds.sum(-1, keepdims=True) @ v[:, group])
        x = x + linear(np.hstack(heads), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def test_logits_are_those_of_the_textbook_formulas():
    model = build_model(SHAPE, 0, "cpu")
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.detach().normal_(0, 0.4, generator=generator)  # Large, so that attention matters.
    weights = {name: value.double().numpy() for name, value in model.state_dict().items()}
    expected = np.stack([textbook_logits(weights, row) for row in SAMPLES])
    np.testing.assert_allclose(model(torch.from_numpy(SAMPLES)).detach().numpy(), expected, atol=1e-4)


def test_weights_follow_from_the_seed_alone_and_are_all_the_state():
    before = torch.get_rng_state()
    first, again, other = (build_model(SHAPE, seed, "cpu") for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.lm_head.weight, other.lm_head.weight)
    assert sum(weight.numel() for weight in first.state_dict().values()) == SHAPE.parameters


def test_a_blank_model_given_anothers_weights_computes_the_same():
    donor, healer = build_model(SHAPE, 0, "cpu"), build_model(SHAPE, 0, "cpu", initialise=False)
    assert not any(weight.any() for weight in healer.parameters() if weight.dim() > 1)
    healer.load_state_dict(donor.state_dict())
    assert next_token_loss(healer, Samples.of_tokens(SAMPLES)) == next_token_loss(
        donor, Samples.of_tokens(SAMPLES)
    )


def test_bf16_keeps_the_loss_and_the_gradients_in_fp32():
    model = build_model(dataclasses.replace(SHAPE, rope_theta=7.0), 0, "cpu")
    with torch.inference_mode():  # First, so that training meets a rotary table that was made here.
        exact = next_token_loss(model, Samples.of_tokens(SAMPLES)).item()
    with torch.autocast("cpu", torch.bfloat16):
        loss = next_token_loss(model, Samples.of_tokens(SAMPLES))
    loss.backward()
    assert {loss.dtype} | {weight.grad.dtype for weight in model.parameters()} == {torch.float32}
    assert loss.item() == pytest.approx(exact, abs=0.01)


def test_it_learns_a_phrase_and_continues_it():
    model = build_model(SHAPE, 0, "cpu")
    optimizer = build_optimizer(model, make_config(optimizer={"lr": 0.01}))
    decay = {id(p): group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert all((decay[id(p)] == 0) == ("norm" in name) for name, p in model.named_parameters())
    phrase = b"abcdefg " * 4
    samples = torch.tensor([list(phrase[start : start + 9]) for start in range(8)])
    for _ in range(100):
        optimizer.zero_grad()
        next_token_loss(model, Samples.of_tokens(samples)).backward()
        optimizer.step()
    assert generate(model, b"abc", 13, seq_len=8, seed=0) == list(b"defg abcdefg ")


def test_generation_is_seeded_and_gives_bytes_whatever_the_weights():
    model = build_model(dataclasses.replace(SHAPE, vocab_size=1000), 0, "cpu")
    assert (
        generate(model, b"", 9, 4, seed=1)
        == generate(model, b"", 9, 4, seed=1)
        != generate(model, b"", 9, 4, seed=2)
    )
    model.lm_head.weight.detach().fill_(math.nan)
    assert len(generate(model, b"a", 3, 4, seed=0)) == 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_starts_from_the_same_weights_and_finds_the_same_loss():
    here, there = build_model(SHAPE, 0, "cpu"), build_model(SHAPE, 0, "cuda")
    torch.testing.assert_close(here.state_dict(), there.state_dict(), rtol=0, atol=0, check_device=False)
    assert next_token_loss(there, Samples.of_tokens(SAMPLES)).item() == pytest.approx(
        next_token_loss(here, Samples.of_tokens(SAMPLES)).item(), 1e-5
    )
