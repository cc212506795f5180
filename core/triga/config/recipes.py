"""From a recipe and its overrides to a checked `Config`, with Hydra."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from triga import peers
from triga.config import (
    ALL_ROLES,
    PLACEMENTS,
    Config,
    EnvConfig,
    HFEngineConfig,
    PlacementConfig,
    TorchTrainerConfig,
    eval_sets,
    references,
)
from triga.config.algorithm import PRESETS
from triga.config.overrides import (
    GROUPS,
    assign,
    choice_classes,
    flatten,
    forget_unset_variables,
    instantiate,
    literal,
    other_choices,
    parse,
)
from triga.config.schema import validate_values
from triga_envs.errors import UserError, first_line, suggest


@dataclass(frozen=True)
class Recipe:
    """A shipped recipe. Its first line is a comment: what it does, then "Needs ..."."""

    name: str
    summary: str
    needs: str
    text: str


Contents = dict[str, Any]
"""A recipe as nested dictionaries."""

_BASES: dict[type, str] = {}


def register_base(name: str, schema: type[Config]) -> None:
    """Offer a root schema, for a recipe to name first in its `defaults`."""
    store = ConfigStore.instance()
    store.store(f"{name}_schema", schema)
    choices = [{"engine": "hf"}, {"trainer": "fsdp"}, {"placement": "collocated"}]
    store.store(name, {"defaults": [f"{name}_schema", *choices, "_self_"]})
    _BASES[schema] = name


def register(group: str, choice: Any) -> None:
    """Register a config class with Hydra, so that `GROUP=NAME` selects it, as in `policy=pi0`."""
    ConfigStore.instance().store(choice.name, choice, group=group)


def registered(group: str) -> dict[str, Any]:
    """Return the config class of each of a group's choices, by its name."""
    shipped()
    return choice_classes(group)


@cache
def shipped() -> dict[str, Recipe]:
    """Register the core's choices and each installed workload's, and list the recipes in its `recipes` folder."""
    store = ConfigStore.instance()
    # Hydra would copy the whole store for each composition, though `load` gives it a copy of whatever it reads.
    store.__deepcopy__ = lambda memo: store  # type: ignore[attr-defined]
    register_base("base", Config)
    register("engine", HFEngineConfig)
    register("trainer", TorchTrainerConfig)
    for name in PLACEMENTS:
        register("placement", PlacementConfig(name))
    for preset in PRESETS.values():
        register("algorithm", preset)
    recipes = {}
    for workload in entry_points(group="triga.workloads"):
        package = workload.load().__name__.rpartition(".")[0]
        for file in (resources.files(package) / "recipes").iterdir():
            name, text = file.name.removesuffix(".yaml"), file.read_text("utf-8")
            summary, _, needs = text.splitlines()[0].removeprefix("# ").partition(" Needs ")
            recipes[name] = Recipe(name, summary, needs.removesuffix("."), text)
    return dict(sorted(recipes.items()))


def load(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """Compose and check a shipped recipe or a YAML file. Every fault found is reported in one `UserError`."""
    config = build(recipe, overrides)
    validate(config)
    return config


def validate(config: Config) -> None:
    _raise(list(validate_values(config)) or list(config.validate()))
    eval_sets.configs(config)


def validate_ranges(config: Config) -> None:
    """Check each value alone, which needs none of the files that the settings name."""
    _raise(list(validate_values(config)))


def validate_environment(config: Config) -> None:
    """Check only what it takes to run the environment, for a command that builds no policy."""
    _raise(list(validate_values(config)) or [*config.validate_evaluation(), *config.env.validate(config)])


@contextmanager
def _forgetting_stored_files() -> Iterator[None]:
    """Remove the recipe files that the body has put into Hydra's store."""
    shipped()
    store = ConfigStore.instance().repo
    before = set(store)
    try:
        yield
    finally:
        for name in store.keys() - before:
            del store[name]


@_forgetting_stored_files()
def _overridden(recipe: str, overrides: Sequence[str], contents: Contents | None) -> tuple[DictConfig, list[str]]:
    """Return a recipe's typed tree with these overrides, and a message for each that does not fit."""
    name = _store_shipped(recipe) if recipe in shipped() else _store_file(recipe, contents=contents)
    parsed = [parse(override) for override in overrides]
    if sweeps := [override.input_line for override in parsed if override.is_sweep_override()]:
        raise UserError(f"{sweeps[0]} has several values. Add -m to sweep over them, or quote it: key=\"'a,b'\".")
    choices = {o.key_or_group: str(o.value()) for o in parsed if o.key_or_group in GROUPS}
    values = {o.key_or_group: o for o in parsed if o.key_or_group not in GROUPS}

    tree, left_out = _compose_leaving_out(recipe, name, choices)
    values = {key: value for key, value in values.items() if not (key in left_out and value.is_delete())}
    problems = list(assign(tree, values))
    references.note_secrets(_written(tree))
    return tree, problems


def run_dir(recipe: str, overrides: Sequence[str], contents: Contents | None = None) -> str | None:
    """Return the `run.dir` of a recipe with these overrides, even if its other settings are incomplete."""
    tree, _ = _overridden(recipe, overrides, contents)
    try:
        return tree.run.dir
    except OmegaConfBaseException as error:
        raise UserError(f"run.dir: {first_line(error)}.") from None


def as_written(recipe: str) -> dict[str, Any]:
    """Return the keys that a recipe's own files set. `defaults` lists the shipped recipes and choices under them."""
    if recipe in shipped():
        return {"defaults": [recipe]}
    path, contents = Path(recipe).expanduser(), read(recipe)
    bases: list[str] = []
    inherited: dict[str, Any] = {}
    for entry in contents.pop("defaults"):
        if isinstance(entry, dict):
            bases += [f"{group}: {choice}" for group, choice in entry.items()]
        elif entry in (*shipped(), *_BASES.values()):
            bases.append(entry)
        elif entry != "_self_":
            inherited |= as_written(str(_sibling(path, entry)))
            bases += inherited["defaults"]
    return inherited | flatten(contents) | {"defaults": bases}


def build(
    recipe: str, overrides: Sequence[str] = (), *, contents: Contents | None = None, policy_only: bool = False
) -> Config:
    """Compose a recipe. Its keys and types are checked, but not its values, nor the files that it names.

    `contents` are those of a run's `config.yaml`, once migrated. With `policy_only`, only the policy's settings need
    the environment variables that they read.
    """
    tree, problems = _overridden(recipe, overrides, contents)
    typed = {parse(override).key_or_group for override in overrides}
    if policy_only:
        forget_unset_variables(tree, "policy")
    if not problems and tree.run.init_from and "policy.path" in _missing(tree):
        tree.policy.path = tree.run.init_from  # It is pointed at the weights once those have been found.
    for key in getattr(OmegaConf.get_type(tree, "env"), "optional_keys", ()):
        if key in _missing(tree):
            OmegaConf.update(tree, key, None)
    if not problems:
        problems = [f"{key} is not set, and {recipe} needs it. Add {key}=..." for key in sorted(_missing(tree))]
    _raise(problems)
    config = instantiate(tree)
    if config.smoke:
        # Keys given together with smoke=true keep their values, on the command line or in a file.
        in_file = "smoke" not in typed and recipe not in shipped()
        pinned = {*typed, *(flatten(read(recipe)) if in_file else ())}
        for key, limit in config.smoke_limits().items():
            if key not in pinned:
                current = OmegaConf.select(tree, key)
                OmegaConf.update(tree, key, limit if current is None else min(current, limit))
        config = instantiate(tree)
        restrict_to_one_device(config, pinned)
    config.references = references.find(_written(tree), config.as_resolved())
    config.is_stored = contents is not None
    config.given = frozenset(typed if config.is_stored else typed | as_written(recipe).keys())
    return config


def _written(tree: DictConfig) -> Contents:
    return cast(Contents, OmegaConf.to_container(tree))


def load_export(card: Mapping[str, Any], overrides: Sequence[str]) -> Config:
    """Return the settings that run an export: its policy, on one device, with no critic and no environment."""
    shipped()
    values = {override.key_or_group: override for override in map(parse, overrides)}
    choices = {"policy": str(card["policy"].get("name")), "algorithm": "grpo", "placement": "single"}
    choices["engine"] = str(values.pop("engine").value()) if "engine" in values else _installed_engine()
    ConfigStore.instance().store("export", {"defaults": ["base", {"policy": "???"}, {"algorithm": "???"}]})
    tree = _compose("the export", "export", choices)
    OmegaConf.set_struct(tree, None)  # the sections' types still refuse unknown keys, and dictionaries take any
    policy = literal(card["policy"])
    if references.variables(card["policy"].get("kwargs")):
        policy["kwargs"] = card["policy"]["kwargs"]
    try:
        tree.merge_with({"policy": policy, "eval": {"temperature": card.get("temperature")}})
    except OmegaConfBaseException as error:
        raise UserError(f"the export's {error.full_key} cannot be read: {first_line(error)}.") from None
    tree.env = EnvConfig("none")
    _raise(list(assign(tree, values)))
    references.note_secrets(_written(tree))
    config = instantiate(tree)
    _raise(list(validate_values(config)))
    return config


def _installed_engine() -> str:
    """Return the name of a standalone engine that is installed, or else `hf`."""
    store = ConfigStore.instance()
    for engine in (instantiate(store.load(f"engine/{name}").node) for name in store.list("engine")):
        with suppress(UserError):
            engine.require()
            if engine.standalone:
                return engine.name
    return "hf"


def restrict_to_one_device(config: Config, pinned: Collection[str]) -> None:
    """Bring the placement down to one device of this machine, but for the `pinned` keys."""
    if not {"placement", "placement.name"} & set(pinned):
        config.placement.name = "single"
    sized = [*(f"placement.{role}" for role in ALL_ROLES), "cluster.nodes", "cluster.gpus_per_node"]
    sized += [f"trainer.{key}" for key in config.trainer.parallel_keys]
    if not any(key.startswith(("placement", "cluster")) for key in pinned):
        sized.append("engine.tensor_parallel")
    for section, name in (key.split(".") for key in sized if key not in pinned):
        setattr(getattr(config, section), name, getattr(type(getattr(config, section)), name))


def dump(config: Config) -> str:
    """Return a recipe that gives this config. It has no `run.dir`, so that a copy of it starts a run of its own."""
    config = replace(config, run=replace(config.run, dir=None))
    escaped = {key: each._replace(value=literal(each.value)) for key, each in config.references.items()}
    settings = references.unresolved(literal(config.as_resolved()), escaped)
    chosen = [{group: getattr(config, group).name} for group in GROUPS]
    # The base has already chosen an engine, a trainer and a placement.
    defaults = [_BASES[type(config)], *chosen[:3], "_self_"]
    defaults += [{f"override {group}": name} for choice in chosen[3:] for group, name in choice.items()]
    return OmegaConf.to_yaml({"defaults": defaults}) + OmegaConf.to_yaml(settings)


def _raise(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))


def read(recipe: str) -> Contents:
    """Read a recipe's file. A section with nothing under it is left out."""
    path = Path(recipe).expanduser()
    if path.is_dir() and (path / "config.yaml").is_file():
        raise UserError(f"{recipe} is a folder. To resume the run in it, use {path / 'config.yaml'} as the recipe.")
    if not path.is_file():
        if path.suffix in (".yaml", ".yml") or len(path.parts) > 1:
            raise UserError(f"there is no recipe file {recipe}.")
        raise UserError(f"there is no recipe {recipe}. {suggest(recipe, shipped())} `triga recipes` lists them.")
    try:
        with path.open("rb") as file:
            contents = OmegaConf.to_container(OmegaConf.load(file))
    except yaml.reader.ReaderError as error:
        raise UserError(f"{recipe} cannot be read as text, at byte {error.position}. Save it as UTF-8.") from None
    except (yaml.YAMLError, OSError, OmegaConfBaseException) as error:
        raise UserError(f"{recipe} is not valid YAML: {' '.join(str(error).split())}") from None
    if isinstance(contents, dict):
        peers.refuse_config(recipe, flatten(contents))
    if not isinstance(contents, dict) or not isinstance(contents.get("defaults"), list):
        raise UserError(f"{recipe} must say what it builds on, as in `defaults: [{next(iter(shipped()))}, _self_]`.")
    if isinstance(placement := contents.get("placement"), dict):  # YAML reads 1:8, eight workers on GPU 1, as 68
        typed = yaml.load(path.read_bytes(), yaml.BaseLoader)["placement"]
        placement.update({role: typed[role] for role in ALL_ROLES if type(placement.get(role)) is int})
    return {str(key): value for key, value in contents.items() if value is not None}


def _sibling(path: Path, entry: str) -> Path:
    return path.with_name(f"{Path(entry).name.removesuffix('.yaml')}.yaml")


def _store_shipped(name: str) -> str:
    """Put a shipped recipe in the store, with those that it builds on. Parsing them all would slow every command."""
    tree = OmegaConf.create(shipped()[name].text)
    for entry in tree.defaults:
        if isinstance(entry, str) and entry in shipped():
            _store_shipped(entry)
    ConfigStore.instance().store(name, tree)
    return name


def _store_file(recipe: str, included_by: tuple[Path, ...] = (), contents: Contents | None = None) -> str:
    """Put a user's recipe in the store, with the files beside it that its `defaults` name. Returns its name there."""
    path, tree = Path(recipe).expanduser(), OmegaConf.create(contents or read(recipe))
    for key, value in tree.items_ex(resolve=False):
        if key in GROUPS and isinstance(value, str):
            raise UserError(f"{recipe}: to choose {key}={value}, put `override {key}: {value}` last in `defaults`.")
        section, dot, rest = str(key).partition(".")
        if dot:
            raise UserError(f"{recipe}: write {section}.{rest} nested, as `{section}: {{{rest}: ...}}`.")
    chain = (*included_by, path.resolve())
    known = [*shipped(), *_BASES.values()]
    for index, entry in enumerate(tree.defaults):
        if not isinstance(entry, str | DictConfig):
            raise UserError(f"{recipe}: {entry} in `defaults` is neither a recipe nor a `group: choice`.")
        if isinstance(entry, str) and entry in shipped():
            _store_shipped(entry)
        elif isinstance(entry, str) and entry not in (*known, "_self_"):
            sibling = _sibling(path, entry)
            if not sibling.is_file() or sibling.resolve() in chain:
                raise UserError(f"{recipe} builds on {entry}, which is not a recipe. {suggest(entry, known)}")
            tree.defaults[index] = _store_file(str(sibling), chain)
    if "_self_" not in tree.defaults:
        tree.defaults.insert(sum(not _is_override(entry) for entry in tree.defaults), "_self_")
    name = f"file_{abs(hash(chain))}"
    ConfigStore.instance().store(name, tree)
    return name


def _is_override(entry: Any) -> bool:
    return not isinstance(entry, str) and any(str(key).startswith("override ") for key in entry)


class _ForeignKey(UserError):
    """A recipe sets a key that its section's choice lacks, and that another choice has."""

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key


def _compose_leaving_out(recipe: str, name: str, choices: Mapping[str, str]) -> tuple[DictConfig, set[str]]:
    """Compose without the keys that were written for a choice which has since been replaced. Those are returned too.

    So `env=metaworld` works on a recipe for LIBERO that sets `env.wrist_camera`.
    """
    left_out = {f"{group}.name" for group in ("engine", "trainer") if group in choices}
    while True:
        try:
            return _compose(recipe, _store_without(name, left_out, choices), choices), left_out
        except _ForeignKey as foreign:
            if foreign.key in left_out:
                raise
            left_out.add(foreign.key)


def _store_without(name: str, keys: Collection[str], typed_groups: Collection[str] | None) -> str:
    """Store a copy of a recipe, and of those that it builds on, without some keys. Returns its name.

    The recipe that the user named keeps its own keys, which may be mistakes, unless their group is in `typed_groups`.
    """
    if not keys or name in (*_BASES.values(), "_self_"):
        return name
    store = ConfigStore.instance()
    tree = store.load(f"{name}.yaml").node
    for group, _, key in (each.partition(".") for each in keys):
        if isinstance(tree.get(group), DictConfig) and (typed_groups is None or group in typed_groups):
            tree[group].pop(key, None)
    tree.defaults = [_store_without(entry, keys, None) if isinstance(entry, str) else entry for entry in tree.defaults]
    store.store(f"{name}_trimmed", tree)
    return f"{name}_trimmed"


def _compose(recipe: str, name: str, choices: Mapping[str, str]) -> DictConfig:
    for group, choice in choices.items():
        known = [option.removesuffix(".yaml") for option in ConfigStore.instance().list(group)]
        if choice not in known:
            raise UserError(f"{group}={choice} is not a choice. {suggest(choice, known)}")
    try:
        with initialize(version_base=None):
            tree = compose(name, [f"{group}={choice}" for group, choice in choices.items()], return_hydra_config=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ or error.__context__ or error
        changed = "".join(f" with {group}={choice}" for group, choice in choices.items())
        if isinstance(cause, ConfigKeyError | ConfigAttributeError):
            if owners := other_choices(str(cause.full_key)):
                message = f"{recipe}{changed}: {cause.full_key} is not a key. {owners}"
                raise _ForeignKey(message, str(cause.full_key)) from None
            siblings = getattr(cause.object_type, "__dataclass_fields__", ())
            hint = peers.hint_for_key(str(cause.full_key)) or suggest(str(cause.key), siblings)
            reason = f"{cause.full_key} is not a key. {hint}"
        else:
            where = f"{cause.full_key}: " if isinstance(cause, OmegaConfBaseException) and cause.full_key else ""
            reason = where + first_line(cause).replace(f"In '{name}': ", "")
        raise UserError(f"{recipe}{changed}: {reason}") from None
    with open_dict(tree):
        chosen = tree.pop("hydra").runtime.choices
    if OmegaConf.get_type(tree) not in _BASES:
        raise UserError(f"{recipe}: `defaults` must begin with a recipe, or one of: {', '.join(_BASES.values())}.")
    if "placement" in choices:  # its presets differ in name alone, so a stored config can take another
        tree.placement.name = choices["placement"]
    for group in GROUPS:
        if not OmegaConf.is_missing(tree, group) and (named := tree[group].get("name")) != chosen.get(group):
            raise UserError(
                f"{recipe} sets {group}.name={named}, but {group}={chosen.get(group)} is what is chosen. "
                f"Remove that {group} section, and choose with {group}=NAME or `override {group}: NAME` in `defaults`."
            )
    return tree


def _missing(tree: DictConfig) -> list[str]:
    return [key for key, value in flatten(_written(tree)).items() if value == "???"]
