"""The command line: demo, inspect, convert, doctor and cache."""


def main() -> None:
    from voxfeed.cli.app import app

    app(prog_name="voxfeed")
