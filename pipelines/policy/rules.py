"""The policy and its rules: which are valid, and what makes a rule fire."""

import hashlib
import re
import unicodedata
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from analyzers.catalog import find_signal, installed_signals
from analyzers.signal import Signal
from pipelines.errors import UserError, suggest
from pipelines.formats.finding import Finding, Reading
from pipelines.formats.marks import UNPLACED, Marks, Passage
from pipelines.formats.profile import Profile

VERSION = 1
MAX_RULES = 4096
RECORDED = "recorded"  # the context of a stored policy, whose plug-ins need not be installed
ONE_WINDOW = "{} exists at step 1 only; remove for_windows"
Role = Literal["system", "developer", "user", "assistant", "tool"]


def fold(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _role_set(value: Any) -> Any:
    names = re.split(r"[\s,;]+", value.strip()) if isinstance(value, str) else value
    return sorted({fold(str(name)) for name in names}) if isinstance(names, list) else names


def reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _known_signal(signal: str, info: ValidationInfo) -> str:
    if not find_signal(signal) and info.context != RECORDED:
        raise ValueError(f"unknown signal {signal!r}; {suggest(signal, installed_signals())}")
    return signal


AnyCase = BeforeValidator(fold)
# Names that look alike must be one name, in metrics and in the check for duplicates.
OneSpelling = AfterValidator(lambda name: unicodedata.normalize("NFC", name))
Number = Annotated[float, BeforeValidator(reject_bool), Field(allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(reject_bool), Field(ge=0)]


class Section(BaseModel, frozen=True, coerce_numbers_to_str=True):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError(f"expected keys such as {', '.join(list(cls.model_fields)[:3])}")
        for key in data:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), cls.model_fields)}")
        return {key: value for key, value in data.items() if value is not None}


class Rule(Section, frozen=True):
    name: Annotated[str, Field(min_length=1, max_length=200), OneSpelling]
    signal: Annotated[str, AnyCase, AfterValidator(_known_signal)]
    action: Annotated[Literal["flag", "redact", "block"], AnyCase]
    above: Number | None = None
    below: Number | None = None
    false_positive_rate: Number | None = Field(default=None, gt=0, lt=1)
    layer: Count | None = None
    head: Count | None = None
    for_windows: Count = Field(default=1, ge=1)
    _calibrated: float | None = PrivateAttr(None)  # the threshold for `false_positive_rate`
    _probes_prompt: bool = PrivateAttr(False)  # which only the profile knows

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if [self.above, self.below, self.false_positive_rate].count(None) != 2:
            raise ValueError("give exactly one of above, below and false_positive_rate")
        if self.false_positive_rate and not self.reads.needs_profile:
            raise ValueError(f"no profile has thresholds for {self.signal}; use above or below")
        if self.step_one and self.for_windows > 1:
            raise ValueError(ONE_WINDOW.format(self.signal))
        if not self.reads.over_heads and (self.layer, self.head) != (None, None):
            raise ValueError(f"{self.signal} has one value a window; remove layer and head")
        if self.action == "redact" and not self.reads.has_passages:
            raise ValueError(f"{self.signal} marks no passages to redact; use flag or block")
        if self.action == "redact" and self.below is not None:
            raise ValueError("only passages above a threshold can be redacted; remove below")
        return self

    @property
    def reads(self) -> Signal:
        return find_signal(self.signal) or Signal(self.signal)

    @property
    def step_one(self) -> bool:
        return self.reads.step_one or self._probes_prompt

    @property
    def threshold(self) -> float:
        return next(b for b in (self.above, self.below, self._calibrated) if b is not None)

    def calibrate(self, profile: Profile | None) -> None:
        """Refuse a signal that `profile` does not give, and take a threshold from it."""
        if not find_signal(self.signal):
            raise UserError(f"no plug-in gives {self.signal}; install it, or give another --policy")
        if not self.reads.needs_profile:
            return
        if profile is None or self.signal not in profile.signals:
            raise UserError(
                f"{self.signal} needs a profile for this model and its watched layers and heads; "
                "make one with `headwatch calibrate` and give --profile"
            )
        self._probes_prompt = profile.probes_prompt(self.signal)  # type: ignore[misc]
        if self.step_one and self.for_windows > 1:
            raise UserError(ONE_WINDOW.format(self.signal))
        if self.false_positive_rate:
            threshold = profile.threshold(self.signal, self.false_positive_rate)
            self._calibrated = threshold  # type: ignore[misc]  # private, and so not frozen

    def breach(self, finding: Finding) -> Reading | None:
        """The reading, if it is past the threshold. An undefined signal never is."""
        reading = finding.read(self.signal, self.layer, self.head)
        if reading is None:
            return None
        value = reading.value
        past = value > self.threshold if self.below is None else value < self.threshold
        return reading if past else None

    def __str__(self) -> str:
        places = [("layer", self.layer), ("head", self.head)]
        place = ", ".join(f"{word} {number}" for word, number in places if number is not None)
        if self.false_positive_rate:
            percent = self.false_positive_rate * 100
            bound = f"the profile's threshold for {percent:g}% false positives"
        else:
            bound = f"{self.threshold:.12g}"
        return (
            f"{self.name}: {self.action} when {self.signal}{f' of {place}' if place else ''} "
            f"is {'above' if self.below is None else 'below'} {bound}"
            + (f" for {self.for_windows} windows in a row" if self.for_windows > 1 else "")
        )


class Policy(Section, frozen=True):
    mode: Annotated[Literal["monitor", "enforce"], AnyCase] = "monitor"
    rules: tuple[Rule, ...] = ()
    timeout_seconds: Number = Field(default=10, gt=0)
    on_unchecked: Annotated[Literal["allow", "block"], AnyCase] = "allow"
    untrusted_roles: Annotated[tuple[Role, ...], BeforeValidator(_role_set)] = ("tool", "user")
    allow_untrusted_spans: bool = False
    allow_attention_biases: bool = False
    annotate: bool = False
    version: Count = Field(default=VERSION, ge=1, le=VERSION)

    @model_validator(mode="before")
    @classmethod
    def _known_version(cls, data: Any) -> Any:
        """Runs before the check of keys, which would refuse a newer file for a new key instead."""
        version = str(data.get("version")) if isinstance(data, dict) else ""
        if version.isdecimal() and int(version) > VERSION:
            raise ValueError(f"policy format {version} is newer than {VERSION}; upgrade Headwatch")
        return data

    @model_validator(mode="before")
    @classmethod
    def _fail_closed(cls, data: Any) -> Any:
        enforcing = isinstance(data, dict) and fold(data.get("mode")) == "enforce"
        return data | {"on_unchecked": data.get("on_unchecked") or "block"} if enforcing else data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.rules) > MAX_RULES:
            raise ValueError(f"{len(self.rules)} rules are more than the limit of {MAX_RULES}")
        names = set()
        for rule in self.rules:
            if rule.name in names:
                raise ValueError(f"two rules are named {rule.name!r}; rename one")
            names.add(rule.name)
        return self

    @cached_property
    def hash(self) -> str:
        """Identifies the policy. Comments, layout and spelt-out defaults do not change it."""
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:12]

    @property
    def rates(self) -> dict[str, list[float]]:
        """For each signal that a rule reads: the false-positive rates that are asked for."""
        rates: dict[str, list[float]] = {rule.signal: [] for rule in self.rules}
        for rule in self.rules:
            rates[rule.signal] += filter(None, [rule.false_positive_rate])
        return rates

    @property
    def enforces(self) -> bool:
        return self.mode == "enforce"

    @property
    def blocks_unchecked(self) -> bool:
        return self.enforces and self.on_unchecked == "block"

    @property
    def needs_profile(self) -> bool:
        return any(rule.reads.needs_profile for rule in self.rules)

    @cached_property
    def redacts(self) -> bool:
        return self.enforces and any(rule.action == "redact" for rule in self.rules)

    @cached_property
    def holds(self) -> Literal["nothing", "first token", "every window"]:
        """Which part of the output is held back until it has a verdict."""
        holding = [rule for rule in self.rules if rule.action != "flag"]
        if not (self.enforces and holding):
            return "nothing"
        return "first token" if all(rule.step_one for rule in holding) else "every window"

    @property
    def may_cut(self) -> bool:
        """Whether a block can come after some tokens have been released."""
        return self.blocks_unchecked or self.holds == "every window"

    @property
    def floor(self) -> float:
        """The lowest score at which a rule lists a passage."""
        rules = (rule for rule in self.rules if rule.reads.has_passages)
        return min((rule.threshold for rule in rules if rule.below is None), default=1)

    def lacks_plugin(self, finding: Finding) -> bool:
        """Whether one has failed on the finding, or a rule's has not loaded in the analyzer."""
        absent = (rule.reads for rule in self.rules if rule.signal not in finding.values)
        return finding.incomplete or any(not signal.needs_profile for signal in absent)

    def take_passages(self, finding: Finding, marks: Marks | None) -> dict[str, list[Passage]]:
        """For each rule on a signal that has passages: those that are over its threshold."""
        tables, found = finding.take_passages(), {}
        for rule in self.rules:
            if marks and (table := tables.get(rule.signal)) is not None:
                over = table[table[:, 2] > rule.threshold, :2].astype(int).tolist()
                found[rule.name] = marks.locate(over) if rule.below is None else []
                if rule.action == "redact" and not all(marks.is_placed(*each) for each in over):
                    found[rule.name].append(UNPLACED)
        return found

    def prepare(
        self, layers: tuple[int, ...], heads: tuple[int, ...], profile: Profile | None
    ) -> None:
        """Before any judging: set thresholds from `profile`, and refuse rules that cannot fire."""
        for rule in self.rules:
            try:
                rule.calibrate(profile)
            except UserError as error:
                raise UserError(f"rule {rule.name!r}: {error}") from None
            checks = ("layer", rule.layer, layers), ("head", rule.head, heads)
            for word, number, watched in checks:
                if number is not None and number not in watched:
                    raise UserError(
                        f"rule {rule.name!r} reads {word} {number}, but the watched {word}s are "
                        f"{', '.join(map(str, watched))}; change the rule or --{word}s"
                    )


def default_policy(profile: Profile | None) -> Policy:
    """The policy if no file is given. It flags loops, and injections if the profile can."""
    injection = Rule(
        name="injection", signal="injection.score", false_positive_rate=0.01, action="flag"
    )
    loop = Rule(name="loop", signal="repetition.score", above=0.9, for_windows=2, action="flag")
    try:
        injection.calibrate(profile)
    except UserError:
        return Policy(rules=(loop,))
    return Policy(rules=(injection, loop))
