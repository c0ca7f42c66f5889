"""`--prompt` and `--generate`: the tokens that go into a model that generates, and come out."""

from typing import NamedTuple

from layerscope._base.errors import LayerscopeError
from layerscope._request.target import parse_counts

DEFAULT_PROMPT = 128
DEFAULT_NEW_TOKENS = 32


class Lengths(NamedTuple):
    """With no `prompt`, its length is that of --input, or else the usual one for the model."""

    prompt: int | None = None
    new_tokens: int = DEFAULT_NEW_TOKENS


def parse_lengths(
    prompt: object, generate: object, default: int = DEFAULT_NEW_TOKENS
) -> list[Lengths]:
    """Return one entry for each prompt length, and none if neither flag was given."""
    prompts, counts = parse_counts("--prompt", prompt), parse_counts("--generate", generate)
    if len(counts) > 1:
        raise LayerscopeError(f"--generate takes one number of tokens, not {generate}.")
    if not (prompts or counts):
        return []
    return [Lengths(length or None, counts[0] if counts else default) for length in prompts or [0]]


def parse_one_length(
    prompt: object, generate: object, default: int = DEFAULT_NEW_TOKENS
) -> Lengths | None:
    lengths = parse_lengths(prompt, generate, default)
    if len(lengths) > 1:
        raise LayerscopeError(
            f"This command takes one --prompt length, not {prompt}. layerscope bench takes several."
        )
    return lengths[0] if lengths else None


def refuse_with_lengths(**flags: object) -> None:
    """Refuse the flags that apply only to a single pass of a model."""
    for name, value in flags.items():
        if value is not None and value is not False:
            raise LayerscopeError(
                f"--{name} can't be used with --prompt or --generate. Leave one of them out."
            )
