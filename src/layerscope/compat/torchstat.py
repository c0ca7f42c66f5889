"""torchstat's `stat` and `ModelStat`, and its command: python -m layerscope.compat.torchstat."""

import typing as _typing

__all__ = ["ModelStat", "stat"]


class ModelStat:
    """`input_size` has no batch and any rank. A greater `query_granularity` gives coarser rows."""

    def __init__(
        self, model: object, input_size: _typing.Sequence[int], query_granularity: int = 1
    ) -> None:
        self._request = model, input_size, query_granularity

    def show_report(self) -> None:
        """Run the model, leaving it as it was, and print the table."""
        from layerscope.compat._torchstat_table import report

        print(report(*self._request))


def stat(model: object, input_size: _typing.Sequence[int], query_granularity: int = 1) -> None:
    """Print each layer's shapes, parameters, memory, MAdd, Flops and share of the time."""
    ModelStat(model, input_size, query_granularity).show_report()


def _main() -> int:
    import argparse
    import sys

    from layerscope._base.errors import LayerscopeError
    from layerscope._readers import factory
    from layerscope._request import Source, parse_inputs

    parser = argparse.ArgumentParser(
        "python -m layerscope.compat.torchstat", description="Print torchstat's table for a model."
    )
    parser.add_argument("-f", "--file", required=True, help="the Python file that defines it")
    parser.add_argument("-m", "--model", required=True, help="its class or function in that file")
    parser.add_argument("-s", "--size", default="3x224x224", help="no batch (default: 3x224x224)")
    flags = parser.parse_args()
    try:
        size = parse_inputs(flags.size)[0].shape
        built = factory.build(Source(f"{flags.file}:{flags.model}"), flags.file, flags.model)
        stat(built.model, size)
    except LayerscopeError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    raise SystemExit(_main())
