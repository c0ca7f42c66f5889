import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from layerscope._cli.progress import progress_shown


def command(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="SOURCE...",
            help="The onnxruntime-android AAR, or a folder with ONNX Runtime's headers and "
            "library. A further folder or a wheel may supply the library.",
        ),
    ],
    abi: Annotated[
        str | None,
        Option(metavar="NAME", help="Android's arm64-v8a (the default), armeabi-v7a, x86_64, x86."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FOLDER", help="Write here, to be given as --runner."),
    ] = None,
) -> None:
    """Build the ONNX Runtime runner for phones and boards.

    The compiler is the one in ANDROID_NDK for an AAR or with --abi, and otherwise CC.
    """
    from layerscope._api.build_runner import build_runner

    with progress_shown():
        built = build_runner(sources, abi=abi, output=output)
    print(built.runner)
    use = "Give it as --runner." if output else "bench and profile find it without --runner."
    print(f"Built for {built.platform}. {use}", file=sys.stderr)
    if built.library is None:
        print(
            f"Warning: the sources have no libonnxruntime.so for {built.platform}, so the device "
            "must have its own. To bring one, add a folder or wheel that has it.",
            file=sys.stderr,
        )
