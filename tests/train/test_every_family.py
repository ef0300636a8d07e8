"""Each causal language model of `transformers` whose default settings shrink to a tiny one that runs."""

import contextlib

import families
import pytest
import torch
import transformers
from families import config_for, export, load_ours, load_theirs, their_loss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from viceroy._base.usage import UsageError
from viceroy.train.data import prepare
from viceroy.train.models.passes import next_token_loss

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("alone")]
alone = families.alone
SMALL = {
    "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim": 32,
    "num_hidden_layers n_layer n_layers num_layers": 4,
    "num_attention_heads n_head n_heads num_heads num_key_value_heads attention_heads": 4,
    "head_dim v_head_dim rotary_dim kv_channels": 8,
    "qk_rope_head_dim qk_nope_head_dim": 4,
    "intermediate_size ffn_dim n_inner dff ffn_hidden_size moe_intermediate_size": 16,
    "shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "vocab_size vocab_size_per_layer_input": 259,
    "sliding_window": 7,
    "mamba_chunk_size chunk_size mamba_d_state state_size": 8,
    "pad_token_id": 0,
    "bos_token_id eos_token_id": 1,
}
SIZES = {name: size for names, size in SMALL.items() for name in names.split()}


def shrunk(fields):
    layers = fields.get("num_hidden_layers")
    small = {key: value for key, value in fields.items() if key != "transformers_version"}
    for key, value in small.items():
        if isinstance(value, dict) and "model_type" in value:
            small[key] = shrunk(value)
        elif key in SIZES and (value is not None or key in ("head_dim", "num_key_value_heads")):
            small[key] = SIZES[key]
        elif isinstance(value, list) and len(value) == layers:
            small[key] = value[:3] + value[-1:]
    return small


def save_tiny(family, folder):
    """False unless `transformers` itself can save it, load it and run it."""
    with contextlib.suppress(Exception):
        usual = transformers.AutoConfig.for_model(family)
        settings = type(usual).from_dict(shrunk(usual.to_dict()))
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(settings).num_parameters()
        if size < 20_000_000:
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
            load_theirs(folder)(input_ids=torch.arange(9)[None], use_cache=False).logits.sum().backward()
            families.add_tokenizer(folder)
            return True
    return False


@pytest.mark.parametrize("family", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_the_loss_the_gradient_and_the_export_are_those_of_transformers(family, tmp_path):
    if not save_tiny(family, source := tmp_path / "source"):
        pytest.skip("its settings do not shrink")
    theirs, tokens = load_theirs(source), torch.arange(20, 30)[None]
    one, other = (theirs(input_ids=each, use_cache=False).logits[0, :5] for each in (tokens, tokens % 25))
    if not torch.allclose(one, other, atol=1e-6) or theirs.config.is_encoder_decoder:
        with pytest.raises(UsageError, match="no causal language model"):
            config_for(source)
        pytest.skip("it is not causal, and is refused")
    config = config_for(source, recompute=True, seq_len=48)
    ours, samples = load_ours(config), prepare(config).batch(0, 2)
    (found := next_token_loss(ours.network.eval(), samples)).backward()
    (expected := their_loss(theirs, samples)).backward()
    assert found.item() == pytest.approx(expected.item(), abs=1e-4)
    mine = dict(ours.module.named_parameters())
    # `from_pretrained` unfreezes what a model has frozen itself.
    pairs = [
        (mine[name].grad, each.grad)
        for name, each in theirs.named_parameters()
        if each.grad is not None and mine[name].requires_grad
    ]
    assert sum((a - b).square().sum() for a, b in pairs) < 1e-6 * sum(b.square().sum() for _, b in pairs)
    back = load_theirs(export(ours, tmp_path / "back"))
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert next_token_loss(ours.network.train(), samples).isfinite()
    print(family, [name for name in sorted(families.ALL) if getattr(config.architecture, name)])
