"""A tiny GR00T's files in NVIDIA's layout, and those of the Qwen3-VL that it names. It imports nothing of Triga's."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from smolvlm import WORDS

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)
ARM = dict.fromkeys(("x", "y", "z", "roll", "pitch", "yaw"), 1)
GROUPS = {"state": ARM | {"gripper": 2}, "action": ARM | {"gripper": 1}}
GEOMETRY = {"image_target_size": [64, 64], "image_crop_size": [57, 57], "shortest_image_edge": 64}
GEOMETRY |= {"crop_fraction": 0.95, "use_albumentations": True}


def write_json(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def write_backbone(folder, full_size=False):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
    text = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 320, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 9, "patch_size": 16}
    ids = {f"{name}_token_id": SPECIAL.index(f"<|{name}|>") for name in ("vision_start", "vision_end")}
    config = {"model_type": "qwen3_vl", "tie_word_embeddings": True, "image_token_id": 5, **ids}
    frames = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2, "image_mean": [0.5] * 3}
    frames |= {
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": (256 if full_size else 64) ** 2, "longest_edge": 2**24},
    }
    write_json(
        folder,
        config=config | ({} if full_size else {"text_config": text, "vision_config": vision}),
        preprocessor_config=frames,
        tokenizer_config={"tokenizer_class": "Qwen2Tokenizer", "pad_token": SPECIAL[0], "chat_template": TEMPLATE},
    )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, initial_alphabet=alphabet, special_tokens=SPECIAL, show_progress=False
    )
    tokenizer.train_from_iterator(WORDS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def network(backbone):
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "positional_embeddings": None}
    dit = heads | {"num_layers": 4, "output_dim": 24, "norm_type": "ada_norm", "interleave_self_attention": True}
    config = {"backbone_embedding_dim": 32, "select_layer": 3, "hidden_size": 24, "input_embedding_dim": 32}
    config |= {"max_num_embodiments": 11, "max_seq_len": 44}
    config |= {"diffusion_model_cfg": dit, "vl_self_attention_cfg": heads | {"num_layers": 1}}
    return config | {"model_name": str(backbone), "load_bf16": False}


def write_files(folder, config, embodiment="libero_sim", **processor):
    """Write all of a checkpoint but its weights."""
    rng = np.random.default_rng(0)

    def figures(size, is_gripper_command):
        centre, radius = (0.5, 0.25) if is_gripper_command else (rng.normal(0, 0.1, size), rng.uniform(0.15, 0.4, size))
        shifts = {"min": -2, "q01": -1.5, "mean": 0, "q99": 1.4, "max": 2}
        measured = {name: centre + shift * radius for name, shift in shifts.items()} | {"std": radius}
        return {name: np.broadcast_to(values, size).tolist() for name, values in measured.items()}

    statistics = {
        what: {name: figures(size, (what, name) == ("action", "gripper")) for name, size in groups.items()}
        for what, groups in GROUPS.items()
    }
    keys = {"video": ["image", "wrist_image"], "language": ["annotation.human.action.task_description"], **GROUPS}
    modalities = {
        what: {"delta_indices": list(range(16 if what == "action" else 1)), "modality_keys": list(names)}
        for what, names in keys.items()
    }
    processor = GEOMETRY | {"modality_configs": {embodiment: modalities}, "use_percentiles": True} | processor
    processor |= {"max_action_horizon": 40}
    write_json(
        folder,
        config=config | {"model_type": "Gr00tN1d7"},
        processor_config={"processor_class": "Gr00tN1d7Processor", "processor_kwargs": processor},
        statistics={embodiment: statistics},
        embodiment_id={"libero_sim": 2, "new_embodiment": 10},
    )
