"""The options of a model call. The Python keywords, the flags of `run` and the fields of /predict derive from here."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from numbers import Integral
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar

from onnxpress.arguments import as_json_object, as_names, as_patterns, flag_of
from onnxpress.errors import OnnxpressError, check_range

BATCH_SIZE = 32
OnText = Callable[[int, str], None]
_MOST_STOPS = 64
_OWN = "the model's own"


class Feature(enum.Enum):
    """A capability of some tasks. The value is the phrase with which other tasks refuse its options."""

    PAIRS = "takes one input at a time"
    CANDIDATES = "has no candidates to choose among"
    HYPOTHESES = "makes no hypotheses of labels"
    BOXES = "finds no boxes"
    PROMPTS = "has no prompts"
    LENGTHS = "has no length limit to choose in a call"
    VECTORS = "gives no vector for an input"
    LANGUAGES = "has no language to choose"
    CHAT = "holds no conversation"
    GENERATION = "generates no text"


@dataclass(frozen=True)
class Option:
    """The help text, validation, and CLI and HTTP exposure of one field of `Call`."""

    feature: Feature | None  # None if every task takes the option
    help: str
    limits: tuple[float, float] | None = None  # if the upper limit is an int, the value must be an integer
    convert: Callable[[Any], object] | None = None  # normalizes the caller's value
    shown_default: str = ""  # what None stands for
    flag_type: object = None  # the type on the command line, if that is not the field's
    metavar: str | None = None
    aliases: tuple[str, ...] = ()  # further flags for it
    is_flag: bool = True  # `onnxpress run` has a flag for it
    is_served: bool = True  # /predict has a field for it


def _as_stops(given: str | Sequence[str]) -> tuple[str, ...]:
    stops = as_patterns(given)
    if len(stops) > _MOST_STOPS or not all(isinstance(text, str) and text for text in stops):
        raise OnnxpressError(f"--stop takes up to {_MOST_STOPS} texts, none of them empty.")
    return stops


def _generating(help: str, least: float, most: float) -> Option:
    return Option(Feature.GENERATION, help, (least, most), shown_default=_OWN)


@dataclass(frozen=True, kw_only=True)
class Call:
    """The options of one model call, validated and normalized. The inputs are passed separately."""

    query: Annotated[
        str | None,
        Option(Feature.PAIRS, "The first text of each pair; the inputs are the second.", aliases=("--question",)),
    ] = None
    labels: Annotated[
        Sequence[str] | None,
        Option(
            Feature.CANDIDATES, "A zero-shot classifier's candidates.", None, as_names, flag_type=str, metavar="A,B"
        ),
    ] = None
    hypothesis_template: Annotated[
        str | None, Option(Feature.HYPOTHESES, "What each candidate is put into.", shown_default="This example is {}.")
    ] = None
    multi_label: Annotated[bool, Option(Feature.HYPOTHESES, "Score each candidate by itself.", convert=bool)] = False
    threshold: Annotated[
        float | None, Option(Feature.BOXES, "The least score of a box.", (0, 1.0), shown_default="0.5")
    ] = None
    batch_size: Annotated[int, Option(None, "The most inputs in one call.", (1, 65536), is_served=False)] = BATCH_SIZE
    prompt_name: Annotated[str | None, Option(Feature.PROMPTS, "One of the model's prompts, such as query.")] = None
    max_length: Annotated[
        int | None, Option(Feature.LENGTHS, "Cut each input to so many tokens.", (1, 10**6), shown_default=_OWN)
    ] = None
    dimensions: Annotated[
        int | None, Option(Feature.VECTORS, "Keep a vector's first so many numbers.", (1, 10**6), shown_default="all")
    ] = None
    normalize: Annotated[
        bool | None,
        Option(Feature.VECTORS, "Scale each vector to length 1.", None, bool, shown_default="if the model does"),
    ] = None
    language: Annotated[
        str | None, Option(Feature.LANGUAGES, "The language spoken, such as de.", shown_default="detected")
    ] = None
    chat: Annotated[bool, Option(Feature.CHAT, "Put each text into the model's chat template.", convert=bool)] = False
    system: Annotated[str | None, Option(Feature.CHAT, "A system prompt. It implies chat.")] = None
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None,
        Option(
            Feature.CHAT,
            'Variables for the chat template, as in {"enable_thinking": false}. They imply chat.',
            convert=functools.partial(as_json_object, flag="--chat-template-kwargs"),
            flag_type=str,
            metavar="JSON",
        ),
    ] = None
    max_new_tokens: Annotated[int | None, _generating("The most tokens to generate.", 1, 10**6)] = None
    num_beams: Annotated[int | None, _generating("The width of the beam search; 1 is none.", 1, 32)] = None
    temperature: Annotated[float | None, _generating("0 always takes the likeliest token.", 0, 100.0)] = None
    top_k: Annotated[int | None, _generating("Sample among so many tokens; 0 is all.", 0, 10**7)] = None
    top_p: Annotated[float | None, _generating("Sample among tokens with this share.", 0, 1.0)] = None
    min_p: Annotated[float | None, _generating("Leave out tokens under this share of the likeliest.", 0, 1.0)] = None
    repetition_penalty: Annotated[float | None, _generating("1 is none.", 0.01, 100.0)] = None
    stop: Annotated[
        Sequence[str] | None,
        Option(Feature.GENERATION, "End the text before any of these.", None, _as_stops, "", list[str], "TEXT"),
    ] = None
    seed: Annotated[int | None, Option(Feature.GENERATION, "Makes sampling repeatable.", (-(2**63), 2**64))] = None
    on_text: Annotated[
        OnText | None,
        Option(None, "Gets an input's number and each piece of its generated text.", is_flag=False, is_served=False),
    ] = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            option = OPTIONS[name]
            if option.convert is not None:
                object.__setattr__(self, name, option.convert(value))
            if option.limits is not None:
                check_range(value, flag_of(name), *option.limits)
                if isinstance(option.limits[1], int) and not isinstance(value, Integral):
                    raise OnnxpressError(f"{flag_of(name)} must be a whole number, not {value!r}.")

    def given(self) -> dict[str, Any]:
        """Return the options that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value is not DEFAULTS[name] and value is not None}


_HINTS = typing.get_type_hints(Call, include_extras=True)
OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
TYPES: dict[str, Any] = {name: hint.__origin__ for name, hint in _HINTS.items()}
DEFAULTS = {field.name: field.default for field in dataclasses.fields(Call)}

EMBEDDING_OPTIONS = ("prompt_name", "max_length", "dimensions", "normalize")

Function = TypeVar("Function", bound=Callable[..., Any])
Keywords = ParamSpec("Keywords")
First = TypeVar("First")
Second = TypeVar("Second")
Result = TypeVar("Result")


def listing(names: Collection[str] = tuple(OPTIONS)) -> Callable[[Function], Function]:
    """Show these options in a function's signature, in place of its `**options`, and explain them in its docstring."""

    def listed(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = (Parameter(n, Parameter.KEYWORD_ONLY, default=DEFAULTS[n], annotation=TYPES[n]) for n in names)
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *added])
        function.__doc__ = "\n".join([f"{inspect.getdoc(function)}\n", *(f"{n}: {OPTIONS[n].help}" for n in names)])
        return function

    return listed


def typed_as(
    call_type: Callable[Keywords, Call],
) -> Callable[
    [Callable[Concatenate[First, Second, ...], Result]], Callable[Concatenate[First, Second, Keywords], Result]
]:
    """Tell type checkers and editors that a method's `**options` are the keywords of `call_type`."""
    return lambda method: method
