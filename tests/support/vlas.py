"""What the tests of the published VLAs share: the tiny checkpoints, and policies and observations to go with them."""

import shutil

import numpy as np
import torch

import smolvlm
from triga.config import recipes
from triga.device import Compute
from triga.ragged import Ragged
from triga.workers import roles
from triga_envs import Spec

WITH_STORED_CHECKPOINTS = ("openvla", "openvla_oft", "pi0", "pi05")
FAMILIES = (*WITH_STORED_CHECKPOINTS, "smolvla", "groot")
LIBERO = {"image": (256, 256, 3), "wrist_image": (256, 256, 3), "state": (8,), "instruction": ()}
L1 = ["policy.head=l1", "policy.cameras=2", "policy.proprio=true", "policy.stop_token=true"]


def tiny(data, family, path=None):
    """The settings that swap a recipe's checkpoint for the tiny one."""
    if family == "smolvla":
        return [f"policy.path={path or smolvlm.folders()[1]}"]
    folder = data / "vla" / family
    tokenizer = [f"policy.tokenizer={folder / 'tokenizer.model'}"] if family.startswith("pi") else []
    return [f"policy.path={path or folder / 'checkpoint'}", *tokenizer]


def copy(data, family, folder, *extras):
    """A checkpoint to change, with any further files of its fixture in it."""
    shutil.copytree(data / "vla" / family / "checkpoint", folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    for name in extras:
        shutil.copyfile(data / "vla" / family / name, folder / name)
    return folder


def libero(chunk, upside_down=True, shapes=LIBERO):
    return Spec(["task"], range(1), range(1), 1, shapes, (7,), chunk, upside_down=upside_down)


def build(recipe, *settings, upside_down=True, device="cpu", shapes=LIBERO):
    """A recipe's policy for LIBERO's observations, without LIBERO."""
    config = recipes.load(str(recipe), settings)
    compute = Compute(torch.device(device), Compute.detect(config.trainer.precision, gpu=False).dtype)
    spec = libero(config.env.chunk, upside_down, shapes)
    return roles.build_policy(config, spec, compute, meta_init=device == "meta")


def words(texts):
    rows = [text.encode() for text in texts]
    return Ragged.of(torch.tensor([*b"".join(rows)], dtype=torch.uint8), torch.tensor([*map(len, rows)]))


def observations(texts, seed=0):
    """Smooth random frames, as LIBERO's are."""
    rng, count = np.random.default_rng(seed), len(texts)
    frames = torch.from_numpy(rng.integers(0, 256, (2, count, 8, 8, 3), dtype=np.uint8))
    main, wrist = frames.repeat_interleave(32, 2).repeat_interleave(32, 3)
    state = torch.from_numpy(rng.uniform(-0.5, 0.5, (count, 8)).astype(np.float32))
    return {"image": main, "wrist_image": wrist, "state": state, "instruction": words(texts)}


VARIANTS = {
    "openvla": ["openvla"],
    "openvla, LoRA": ["openvla", "policy.lora_rank=2", "policy.freeze=vision"],
    "oft": ["openvla_oft", "policy.horizon=3"],
    "oft, L1, LoRA": ["openvla_oft", *L1, "policy.lora_rank=2"],
    "oft, heads": ["openvla_oft", *L1, "policy.freeze=backbone"],
    "pi0": ["pi0", "policy.delta_dims=6"],
    "pi0, Flow-Noise, whole": ["pi0", "policy.noise=flow_noise", "policy.freeze=nothing", "policy.cameras=1"],
    "pi05": ["pi05"],
    "pi05, Flow-Noise, LoRA": ["pi05", "policy.noise=flow_noise", "policy.freeze=vision", "policy.lora_rank=2"],
    "groot": ["groot"],
}
TEXTS = ["open the top drawer", "pick up the black bowl between the plate and the ramekin", "go"]
