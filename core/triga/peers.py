"""Recognising the configs, the keys and the checkpoints of the systems that users come from."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from triga_envs.errors import UserError

_WEIGHTS = Path("actor/model_state_dict/full_weights.pt")


class Peer(NamedTuple):
    """A system whose jobs a command of Triga's converts."""

    name: str
    command: str
    sections: tuple[str, ...]
    """The sections of its configs that no recipe has, such as `actor` or `env.train`."""
    keys: Mapping[str, str]
    """Our key for each of its own that has one."""

    def owns(self, key: str) -> bool:
        return key in self.keys or any(key.startswith(f"{section}.") for section in self.sections)


_peers: dict[str, Peer] = {}


def register(peer: Peer) -> None:
    _peers[peer.name] = peer


def hint_for_key(key: str) -> str:
    """Say what to do about a key that is not ours. It is empty unless the key is a peer's."""
    for peer in _peers.values():
        if key in peer.keys:
            return f"It is {peer.name}'s name for {peer.keys[key]}."
        if peer.owns(key):
            return f"It is {peer.name}'s, and `triga {peer.command} FILE {key}=...` converts it."
    return ""


def refuse_config(file: str, keys: Collection[str]) -> None:
    """Raise if a file with these dotted keys is a peer's config, and not a recipe with one stray key."""
    for peer in _peers.values():
        if sum(map(peer.owns, keys)) > len(keys) / 2:
            raise UserError(
                f"{file} is a config of {peer.name}'s. Convert it first: triga {peer.command} {file} > recipe.yaml"
            )


def rlinf_weights(path: Path) -> Path | None:
    """Return the weights of an RLinf checkpoint, if `path` is its `global_step_N`, a folder in that, or a .pt file."""
    path = path.expanduser()
    places = [path / Path(*_WEIGHTS.parts[skipped:]) for skipped in range(len(_WEIGHTS.parts))]
    places += [path] if path.suffix == _WEIGHTS.suffix else []
    if weights := next((place for place in places if place.is_file()), None):
        return weights
    for shards in (path / "actor/dcp_checkpoint", path / "dcp_checkpoint"):
        if shards.is_dir():
            raise UserError(
                f"{path} has only RLinf's sharded state, and no {_WEIGHTS.name}. Make that with RLinf's "
                f"convert_dcp_to_pt.py, as {shards.parent / Path(*_WEIGHTS.parts[1:])}."
            )
    return None
