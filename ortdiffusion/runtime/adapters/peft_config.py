"""An adapter's alpha and other settings, from PEFT's file beside it or from its own header."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ortdiffusion.errors import InputError, first_line
from ortdiffusion.files import PEFT_CONFIG, companions
from ortdiffusion.runtime.adapters import keys
from ortdiffusion.weights import TensorFile

MAX_CONFIG_BYTES = 4 * 10**6
_KINDS = ("LORA", "LOHA", "LOKR")
# These take their first factors out of the model's weights, and are trained on what is left.
_ON_OTHER_WEIGHTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MAX_EXPRESSIONS = 100
_DEFAULT = 8  # PEFT's rank and alpha alike, where its config lacks one
_NAME = re.compile(r"[\w.]+")
_DIFFUSERS_ENTRY = "lora_adapter_metadata"
_CONFIG_ENTRIES = ("lora_config", "peft_config", "adapter_config")  # JSON, from other trainers
# What a header's plain entries are called, by PEFT's name. A network's name may come before each.
_ENTRIES = {
    **dict.fromkeys(("lora_alpha", "network_alpha", "alpha"), "lora_alpha"),
    **dict.fromkeys(("r", "rank", "lora_rank", "network_dim"), "r"),
    **{name: name for name in ("use_rslora", "alpha_pattern", "rank_pattern", "peft_type")},
}
_WORDS = {"true": True, "false": False, "none": None, "dynamic": None, "": None}


class PeftConfig:
    """An adapter's settings, under PEFT's names. False if it has none."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file.name
        self._patterns: dict[tuple[Sequence[str], str], _Patterns] = {}
        beside = [path for path in companions(file.path) if path.name == PEFT_CONFIG]
        self._source = f"The {PEFT_CONFIG} of" if beside else "The metadata in"
        try:
            text: str | bytes = file.metadata.get(_DIFFUSERS_ENTRY, "{}")
            if beside:
                with beside[0].open("rb") as opened:
                    text = opened.read(MAX_CONFIG_BYTES + 1)
            if len(text) > MAX_CONFIG_BYTES:
                raise ValueError(f"it has over {MAX_CONFIG_BYTES:,} bytes")
            settings = {**json.loads(text)}
            self._is_pefts = bool(settings)
            settings = settings or _plain_entries(file.metadata) or _kohyas_entries(file)
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise self._damaged(error) from error
        self._settings: dict[tuple[str | None, str], Any] = {}  # by network and name
        for key, value in settings.items():
            owner, _, name = key.rpartition(".")
            self._check(name, value)
            self._settings[keys.network_in(owner), name] = value

    def __bool__(self) -> bool:
        return bool(self._settings)

    @property
    def encoder(self) -> str | None:
        """The text encoder that PEFT adapted, if the class that it recorded tells."""
        mapping = str(self._settings.get((None, "auto_mapping")))
        return next((part for name, part in keys.ENCODER_CLASSES.items() if name in mapping), None)

    def gain(
        self, networks: Sequence[str], layers: Sequence[str], shape: Sequence[int], rank: int | None
    ) -> float:
        """Return alpha over the rank, for a layer of this shape or for several fused ones.

        `networks` are the names of their part. `rank` is None if the tensors don't show it.
        """
        names = ["conv_alpha"] * (math.prod(shape[2:]) > 1) + ["lora_alpha", "alpha"]
        try:
            alpha = self._of_layer(networks, layers[0], "alpha_pattern", *names)
            config_rank = self._of_layer(networks, layers[0], "rank_pattern", "r")
            marks = ("peft_type", *["r", "target_modules"] * self._is_pefts)
            # Only PEFT has a default for alpha, and applies one to a LoKr without factors.
            if not (alpha is not None and rank) and not any(self._get(networks, n) for n in marks):
                return 1.0
            alpha = _DEFAULT if alpha is None else alpha
            # A converter that fuses layers adds up their ranks, and keeps the header.
            if rank and not (isinstance(config_rank, int) and rank == config_rank * len(layers)):
                config_rank = rank
            divisor = float(_DEFAULT if config_rank is None else config_rank)
            is_stabilised = self._get(networks, "use_rslora")
            gain = float(alpha) / (math.sqrt(divisor) if is_stabilised else divisor)
            if not math.isfinite(gain):
                raise ValueError(f"its alpha is {alpha}")
        except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
            raise self._damaged(error) from error
        return gain

    def _of_layer(self, networks: Sequence[str], layer: str, patterns: str, *defaults: str) -> Any:
        if (networks, patterns) not in self._patterns:
            self._patterns[networks, patterns] = _Patterns(self._get(networks, patterns) or {})
        values = (
            self._patterns[networks, patterns].get(layer),
            *(self._get(networks, name) for name in defaults),
        )
        return next((value for value in values if value is not None), None)

    def _get(self, networks: Sequence[str], name: str) -> Any:
        places = ((network, name) for network in (*networks, None))
        return next((self._settings[place] for place in places if place in self._settings), None)

    def _check(self, name: str, value: Any) -> None:
        if name == "peft_type" and value not in (None, *_KINDS):
            raise InputError(
                f"{self._file} is PEFT's {str(value)[:40]}, which isn't supported. "
                + keys.USE_SUPPORTED
            )
        if name == "init_lora_weights" and str(value).lower().startswith(_ON_OTHER_WEIGHTS):
            raise InputError(
                f"{self._file} was begun with {str(value)[:40]}, which changes the model's own "
                "weights too. Save it again with PEFT's path_initial_model_for_weight_conversion."
            )

    def _damaged(self, error: Exception) -> InputError:
        return InputError(
            f"{self._source} {self._file} can't be read: {first_line(error)}. Get it again."
        )


def _plain_entries(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a header under PEFT's names, if they include an alpha."""
    entries = dict(header)
    for name in _CONFIG_ENTRIES:
        if isinstance(inner := _value(header.get(name)), dict):
            entries |= inner
    settings = {}
    # A bare `alpha` comes first, so that a more exact name replaces it.
    for key in sorted(entries, key=len):
        owner, dot, name = key.rpartition(".")
        # Other things have an alpha too, such as an optimiser.
        is_loras = not owner or keys.network_in(owner) or "lora" in key.lower()
        if name in _ENTRIES and is_loras and (value := _value(entries[key])) is not None:
            settings[owner + dot + _ENTRIES[name]] = value
    return settings if any(key.endswith("lora_alpha") for key in settings) else {}


def _kohyas_entries(file: TensorFile) -> dict[str, Any]:
    """Return the settings that Kohya's trainer records, unless the factors include alpha already.

    Its converters multiply them by it as they give them PEFT's names, and keep the whole header.
    """
    header = file.metadata
    is_converted = "ss_network_module" in header and any(".lora_A." in key for key in file.views)
    if is_converted or (alpha := _value(header.get("ss_network_alpha"))) is None:
        return {}
    arguments = _value(header.get("ss_network_args"))
    conv_alpha = arguments.get("conv_alpha") if isinstance(arguments, dict) else None
    return {"lora_alpha": alpha, "conv_alpha": _value(conv_alpha)}


def _value(entry: Any) -> Any:
    """Return what a header's entry stands for. Trainers write it with `json.dumps` or `str`."""
    if not isinstance(entry, str):
        return entry
    try:
        return json.loads(entry)
    except ValueError:
        return _WORDS.get(entry.lower(), entry)


class _Patterns:
    """Values by the end of a layer's name, or a regular expression for it. The first one wins."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = list(values.values())
        self._names = {key: at for at, key in enumerate(values) if _NAME.fullmatch(key)}
        others = [(at, key) for at, key in enumerate(values) if key not in self._names]
        if len(others) > _MAX_EXPRESSIONS:
            raise ValueError(f"it has over {_MAX_EXPRESSIONS} regular expressions")
        self._expressions = [(at, _expression(key)) for at, key in others]

    def get(self, layer: str) -> Any:
        bare = layer.removeprefix("text_model.")  # which only some of transformers' releases have
        names = (bare, f"text_model.{bare}")
        pieces = names[1].split(".")
        places = [self._names.get(".".join(pieces[at:])) for at in range(len(pieces))]
        places += [at for at, regex in self._expressions if any(map(regex.search, names))]
        first = min((at for at in places if at is not None), default=None)
        return None if first is None else self._values[first]


def _expression(text: str) -> re.Pattern[str]:
    """Compile an expression, unless it is of a kind that could backtrack for hours."""
    repeats = len(re.findall(r"(?<!\()[*+?{]", re.sub(r"\\d[*+]", "", text)))
    is_nested = re.search(r"\)[*+{]", text)
    if len(text) > 200 or repeats > 2 or text.count("|") > 8 or text.count("*") > 4 or is_nested:
        raise ValueError(f"the pattern {text[:60]!r} is too intricate")
    return re.compile(rf"(?:^|\.)(?:{text})$")
