import layerscope
from layerscope._cli.command import report_command


def _run_demo() -> "layerscope.Report":
    from layerscope._api.demo import demo

    return demo()


command = report_command(
    _run_demo, "Profile and optimise a built-in network. Writes into ./layerscope-demo."
)
