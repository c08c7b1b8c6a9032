"""The command line: demo, inspect, convert, doctor and cache."""


def main() -> None:
    from voxfeed.cli.app import app

    app(prog_name="voxfeed", windows_expand_args=False)  # patterns are voxfeed's to read
