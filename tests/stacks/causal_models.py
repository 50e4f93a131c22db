"""`python -m tests.stacks.causal_models [TYPE ...]`: trains transformers' causal language models.

Each type that shrinks to a toy takes three steps at changing lengths, compiled first. None may
differ from eager, and at least 95% must stay traced.
"""

import collections
import copy
import sys
import warnings

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tracesplit
from tests.oracles import assert_identical, brief_search
from tests.stacks.test_architectures import SIZES

_MOST_WEIGHTS = 5_000_000
_SIZES = SIZES | {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "decoder_layers"), 2),
    **dict.fromkeys(("n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **{"max_position_embeddings": 128, "is_decoder": True},
}


def _shrunk(config):
    stored = config.to_dict()
    wanted = {config.attribute_map.get(key, key): value for key, value in _SIZES.items()}
    wanted = {key: value for key, value in wanted.items() if key in stored}
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), hf.PreTrainedConfig):
            wanted[key] = _shrunk(inner)
    return type(config)(**wanted)


def _steps(run, model, lengths):
    torch.manual_seed(1)
    losses = []
    for length in lengths:
        ids = torch.randint(2, 64, (3, length))
        losses.append(run(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
    return losses, [weight.grad for weight in model.parameters()], torch.get_rng_state()


def toy(name):
    """Returns a model that eager can train, or None."""
    try:
        config = _shrunk(hf.AutoConfig.for_model(name))
        with torch.device("meta"):
            if hf.AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_WEIGHTS:
                return None
        model = hf.AutoModelForCausalLM.from_config(config).train()
        _steps(trial := copy.deepcopy(model), trial, [5])
    except Exception:
        return None
    return model


def outcome(name):
    if (model := toy(name)) is None:
        return "no toy", ""
    lengths, fast = (20, 14, 18), tracesplit.compile(copy.deepcopy(model), budget="min")
    with warnings.catch_warnings(record=True) as caught, brief_search():
        warnings.simplefilter("always")
        try:
            assert_identical(_steps(fast, fast, lengths), _steps(model, model, lengths))
        except Exception as error:
            return "failed", repr(error)
    said = (str(each.message) for each in caught)
    return tracesplit.last_split(fast).mode, next((s for s in said if "runs live" in s), "")


def main(*names):
    counts = collections.Counter()
    for name in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind, detail = outcome(name)
        counts[kind] += 1
        print(f"{name}: {kind} {detail:.400}", flush=True)
    print(dict(counts))
    return bool(counts["failed"]) or counts["live"] > 0.05 * (counts["live"] + counts["traced"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
