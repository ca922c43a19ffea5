"""Give the columns of the user's data their roles, such as text or label: from --column, or by their names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.runtime.sample import Columns, Kind

_QUERIES = "query question"
_TEXTS = "text texts sentence sentences review review_text content comment comment_text tweet message body utterance"
_PASSAGES = "document doc passage context paragraph"
_USUAL_NAMES = {
    "text": f"{_TEXTS} {_QUERIES} sentence1 text1 question1 text_a sentence_a premise",
    "text_pair": f"text_pair {_PASSAGES} sentence2 text2 question2 text_b sentence_b hypothesis",
    "image": "image images img image_path image_file path file file_name file_path photo picture",
    "audio": "audio audio_path audio_file audio_filepath recording wav wav_filename path file file_name file_path",
    "transcript": "transcript transcription text sentence utterance",
    "label": "label labels class category target sentiment relevance gold_label",
    "score": "score similarity similarity_score relatedness_score",
    "id": "id",
    "tokens": "tokens",
    "tags": "tags ner_tags ner labels",
}
_ROLE_SYNONYMS = {"query": "text", "question": "text", "document": "text_pair", "context": "text_pair"}
REQUIRED_ROLES = {
    Kind.TEXT: ("text",),
    Kind.PAIR: ("text", "text_pair"),
    Kind.IMAGE: ("image",),
    Kind.AUDIO: ("audio",),
}


def name_key(name: str) -> str:
    """Normalize a column name, so that "Text Pair", "text_pair" and "textPair" are equal."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def given_columns(columns: Mapping[str, str], wanted: Columns) -> dict[str, str]:
    """Validate --column, and return the column name for each canonical role. An empty name leaves the role unused."""
    if not isinstance(columns, Mapping) or not all(isinstance(part, str) for pair in columns.items() for part in pair):
        raise OnnxpressError('`column` must map roles to column names, such as {"text": "review"}.')
    given: dict[str, str] = {}
    for spelled, name in columns.items():
        role = spelled.strip().lower().replace("-", "_")
        role = (
            "transcript"
            if "transcript" in wanted.roles and role in ("text", "label")
            else _ROLE_SYNONYMS.get(role, role)
        )
        if role not in _USUAL_NAMES:
            raise unknown_choice("column role", spelled, [*_USUAL_NAMES, *_ROLE_SYNONYMS])
        if given.setdefault(role, name) != name:
            raise OnnxpressError(f"The columns {given[role]!r} and {name!r} both have the role {role}. Keep one.")
    return given


def names_a_search(names: Sequence[str] | None, given: Mapping[str, str]) -> bool:
    """Whether an embedder's data pairs queries with documents, by the user's roles or else by its columns' names."""
    if given.keys() & {"text", "text_pair", "tokens"}:
        rates_similarity = _has_score(names or (), given) and not given.get("label")
        return bool(given.get("text") and given.get("text_pair")) and not rates_similarity
    return bool(_query_and_text(names or ()))


def with_relevance(names: Sequence[str], given: Mapping[str, str]) -> Mapping[str, str]:
    """Turn the label role off for a search, unless a column clearly holds relevance. `category` would not count."""
    if "label" in given or (not given.get("score") and _called("label labels relevance", names)):
        return given
    return {**given, "label": ""}


def known_keys(given: Mapping[str, str]) -> frozenset[str]:
    """Return the `name_key` of every column name that could have a role."""
    return _keys(" ".join(_USUAL_NAMES.values())) | {name_key(name) for name in given.values() if name}


def find_columns(
    names: Sequence[str], wanted: Columns, given: Mapping[str, str], origin: str, notes: list[str]
) -> dict[str, str]:
    """Return the column name for each role that has one. An ambiguous input column raises; any other gets a note."""
    kind = wanted.kind
    found = {role: _given_column(name, role, names, origin) for role, name in given.items() if name}
    if kind is Kind.PAIR and not given.keys() & {"text", "text_pair"}:
        found |= _query_and_text(_unused(names, found))
    for role in wanted.roles:
        if role in given or role in found or not _is_looked_for(role, wanted, given, found, names):
            continue
        fitting = _fitting(role, wanted, _unused(names, found), given)
        if len(fitting) == 1:
            found[role] = fitting[0]
        elif fitting:
            problem = f"More than one column of {origin} could be the {role}: {_listed(fitting)}."
            if role in REQUIRED_ROLES[kind] or role == "text_pair":
                raise OnnxpressError(f"{problem} Its columns are {_listed(names)}. Pass --column {role}=NAME.")
            notes.append(f"{problem} None was used; choose one with --column {role}=NAME.")
    for role in REQUIRED_ROLES[kind]:
        if role not in found and not (kind is Kind.TEXT and "tokens" in found):
            raise OnnxpressError(
                f"No column of {origin} looks like the {role}. Its columns are {_listed(names)}. "
                f"Pass --column {role}=NAME or, if those are values, add a header row that names the columns."
            )
    if kind is Kind.TEXT and "text_pair" not in given:
        _refuse_a_doubtful_pair(found, origin)
    used = {role: name for role, name in found.items() if role in wanted.roles}
    notes.append(f"Columns used: {', '.join(f'{name[:40]!r} as {role}' for role, name in used.items())}.")
    return used


def _is_looked_for(
    role: str, wanted: Columns, given: Mapping[str, str], found: Mapping[str, str], names: Sequence[str]
) -> bool:
    if role == "tokens":  # beside a text, a column of that name is usually a count
        has_tags = "tags" in given or bool(_called(_USUAL_NAMES["tags"], names))
        has_only_tokens = all(name_key(name) in ("tokens", "id") for name in names)
        return (has_tags and "tags" in wanted.roles) or ("text" not in found and (has_tags or has_only_tokens))
    if role == "text_pair" and wanted.kind is Kind.TEXT:
        return "text" not in given and _reads_pairs(wanted, given, names)
    return role != "tags" or "tokens" in found


def _reads_pairs(wanted: Columns, given: Mapping[str, str], names: Sequence[str]) -> bool:
    """Whether a second text is of use: the model takes pairs, or is an embedder whose data rates their similarity."""
    return wanted.takes_pairs or ("score" in wanted.roles and _has_score(names, given))


def _has_score(names: Sequence[str], given: Mapping[str, str]) -> bool:
    return bool(given.get("score") or _called(_USUAL_NAMES["score"], names))


def _refuse_a_doubtful_pair(found: Mapping[str, str], origin: str) -> None:
    """Refuse a passage column beside a text that is no query: it could be a pair's second text, or only background."""
    first, second = found.get("text", ""), found.get("text_pair", "")
    if _called(_PASSAGES, [second]) and not _called(_QUERIES, [first]):
        raise OnnxpressError(
            f"{origin} has the columns {_listed([first, second])}, and this model takes one text or a pair. Pass "
            f"--column text={first} for that text alone, or --column text_pair={second} for pairs."
        )


def position_of(name: str, names: Sequence[str], where: str) -> int | None:
    """Return the index of the column `name` in `names`. An exact match wins over another spelling."""
    matches = [index for index, other in enumerate(names) if other == name]
    matches = matches or [index for index, other in enumerate(names) if name_key(other) == name_key(name)]
    if len(matches) > 1:
        raise OnnxpressError(f"{where}: more than one column is called {name!r}. Rename all but one of them.")
    return matches[0] if matches else None


def _keys(names: str) -> frozenset[str]:
    return frozenset(map(name_key, names.split()))


def _called(usual: str, names: Sequence[str]) -> list[str]:
    keys = _keys(usual)
    return [name for name in names if name_key(name) in keys]


def _unused(names: Sequence[str], found: Mapping[str, str]) -> list[str]:
    return [name for name in names if name not in found.values()]


def _given_column(name: str, role: str, names: Sequence[str], origin: str) -> str:
    position = position_of(name, names, origin)
    if position is None:
        raise OnnxpressError(
            f"There is no column {name!r} in {origin}. Its columns are {_listed(names)}. "
            f"Pass one of them as --column {role}=NAME."
        )
    return names[position]


def _query_and_text(names: Sequence[str]) -> dict[str, str]:
    """Find a pair's columns from one query column and one document column, which may be called "text"."""
    queries, texts = _called(_QUERIES, names), _called(_USUAL_NAMES["text_pair"], names) or _called(_TEXTS, names)
    return {"text": queries[0], "text_pair": texts[0]} if len(queries) == len(texts) == 1 else {}


def _fitting(role: str, wanted: Columns, names: Sequence[str], given: Mapping[str, str]) -> list[str]:
    if exact := _called(role, names):
        return exact
    usual = _called(_USUAL_NAMES[role], names)
    if role == "text" and wanted.kind is Kind.TEXT:
        if _reads_pairs(wanted, given, names) or not usual:
            return usual or _called(_PASSAGES, names)
        return _called(f"{_USUAL_NAMES['text']} {_USUAL_NAMES['text_pair']}", names)
    return usual or (_called(_TEXTS, names) if role == "text_pair" and wanted.kind is Kind.PAIR else [])


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(repr(name[:40]) for name in names[:30]) or "(none)"
    return listed if len(names) <= 30 else f"{listed} and {len(names) - 30} more"
